"""A contract for import-linter, whose own overlooks a circle through a package's `__init__`."""

from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    def check(self, graph, verbose):
        circles = [
            (module, *way_back)
            for module in sorted(graph.modules)
            for imported in graph.find_modules_directly_imported_by(module)
            if (way_back := graph.find_shortest_chain(imported, module))
        ]
        return ContractCheck(kept=not circles, metadata={"circles": circles})

    def render_broken_contract(self, check):
        for circle in check.metadata["circles"]:
            output.print_error(" -> ".join(circle))
