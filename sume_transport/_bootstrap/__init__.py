"""How `sume-transport run` gets into each Python process under its command.

The command puts the folder `hook` on PYTHONPATH, so each Python imports our `sitecustomize` as it
starts. That runs the user's own `sitecustomize`, and calls `child.protect` once it is needed.

A Python that is given another PYTHONPATH, or -E or -I, would miss the hook. So the wheel also has
`sume_transport.pth`, and `sume_transport.start` for Python 3.15 on (PEP 829). Both call
`_sume_transport_start`, which puts the folder on `sys.path` if the command's variable is set.

That variable names a scratch folder, where each Python leaves word of whether it is protected. The
command reads it at the end, because a child's stderr may never be seen.
"""
