"""What a request costs, and the free routes that tell of it: estimate, catalog and balance."""

import re
from decimal import ROUND_CEILING, Decimal
from urllib.parse import unquote

from . import _shapes
from ._knobs import Knobs
from ._shapes import Answer, Json, media_kind
from ._traffic import Request, fields_of

_USUAL_PRICE = 0.99  # USD
_USUAL_MODELS = ("sandbox-video", "sandbox-image")
_AMPLE_BALANCE = 1_000_000  # USD, shown for a balance with no limit
_MODEL_IN_PATH = re.compile(r"/v1/models/(.+)/runs")


def model_of(request: Request) -> str:
    """The model that a submit names, in its path or in its body."""
    if in_path := _MODEL_IN_PATH.fullmatch(request.path):
        return unquote(in_path[1])
    if request.path.startswith("/v1/sume/remix"):
        return "sume-remix"
    model = fields_of(request.parsed()).get("model")
    return model if isinstance(model, str) else "sandbox"


def hold_for(request: Request, knobs: Knobs) -> Decimal:
    """What a submit reserves: its estimate, rounded up to the cent."""
    price = _price(model_of(request), fields_of(request.parsed()), knobs)
    return price.quantize(Decimal("0.01"), ROUND_CEILING)


def estimate(request: Request, knobs: Knobs) -> Answer:
    fields = fields_of(request.parsed())
    model = fields.get("model")
    if not isinstance(model, str):
        return _shapes.invalid("model", "Expected the id of a model.")
    if model in knobs.unpriceable:
        return _shapes.error("model_not_found")
    # Sume takes a flat body too, but then overlooks its resolution.
    flat = {name: value for name, value in fields.items() if name != "resolution"}
    usd = _price(model, fields_of(fields.get("input", flat)), knobs)
    price = {"currency": "USD", "usd": str(usd), "usd_micros": _micros(usd)}
    return _shapes.ok({"model": model, **price})


def catalog(knobs: Knobs, kind: str | None = None) -> Answer:
    """The models that have a price, or those of one kind."""
    names = dict.fromkeys([*_USUAL_MODELS, *knobs.prices])
    models = [catalog_entry(name, knobs) for name in names if name not in knobs.unpriceable]
    of_kind = [model for model in models if kind in (None, model["kind"])]
    return _shapes.ok({"currency": "USD", "models": of_kind})


def catalog_entry(model: str, knobs: Knobs) -> Json:
    entry: Json = {"id": model, "name": model, "kind": media_kind(model)}
    entry["pricing"] = {"currency": "USD"}
    if not callable(knobs.prices.get(model)):  # a function has no price until it has an input
        usd = _price(model, {}, knobs)
        entry["pricing"] |= {"from_usd": str(usd), "from_usd_micros": _micros(usd)}
    return entry


def balance(knobs: Knobs) -> Answer:
    usd = _AMPLE_BALANCE if knobs.balance_usd is None else knobs.balance_usd
    return _shapes.ok({"balance": usd, "currency": "USD", "balance_usd_micros": _micros(usd)})


def _price(model: str, fields: Json, knobs: Knobs) -> Decimal:
    """To four places. Estimates and holds both come from here, so they cannot disagree."""
    price = knobs.prices.get(model, _USUAL_PRICE)
    if callable(price):
        price = price({name: value for name, value in fields.items() if name != "model"})
    return Decimal(f"{price:.4f}")


def _micros(usd: Decimal | float) -> int:
    return round(usd * 1_000_000)
