"""A FastAPI service that takes orders and hears of their jobs by webhook, on several workers.

To try it at no cost, from this folder, with a Redis on this machine:

    sume-transport sandbox --fail queue &    # the first job fails
    export SUME_API_BASE_URL=http://127.0.0.1:8787 SUME_API_KEY=anything
    export SUME_WEBHOOK_SECRET=...           # the one that the sandbox prints
    export PUBLIC_URL=http://127.0.0.1:8000 REDIS_URL=redis://127.0.0.1
    uvicorn studio:app --workers 2 &
    curl -X POST "$PUBLIC_URL/acme/orders/7?prompt=a+fox"
    curl "$PUBLIC_URL/acme/orders/7"

When the next step is `retry_later`, post the order again. `redis-cli hgetall spend` shows what each
tenant has spent. That sum needs every span, so it is right only if you do not sample.

A real service must also authenticate its tenants, and answer a submit's errors.
"""

import json
import logging
import os
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, HTTPException, Request
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from redis import Redis
from redis.asyncio import Redis as AsyncRedis

import sume_transport

SUME_URL = os.environ.get("SUME_API_BASE_URL", "https://api.sume.com")
AUTH = {"Authorization": f"Bearer {os.environ['SUME_API_KEY']}"}
WEBHOOK_URL = os.environ["PUBLIC_URL"] + "/hooks/sume"
REDIS_URL = os.environ["REDIS_URL"]


class SpendByTenant(SpanProcessor):
    """One span for each job has its cost, and a name such as "acme/order-7"."""

    totals = Redis.from_url(REDIS_URL)

    def on_end(self, span):
        if usd := span.attributes.get("sume.cost.usd"):
            tenant = span.attributes.get("sume.operation", "unnamed").partition("/")[0]
            self.totals.hincrbyfloat("spend", tenant, usd)


tracing = TracerProvider()  # add your exporter to it
tracing.add_span_processor(SpendByTenant())
trace.set_tracer_provider(tracing)


@asynccontextmanager
async def lifespan(app: FastAPI):
    sume = httpx.AsyncClient(base_url=SUME_URL, headers=AUTH, timeout=20)
    sume_transport.enable(sume, journal=REDIS_URL, max_wait=10, raise_on="any")
    async with sume, AsyncRedis.from_url(REDIS_URL, decode_responses=True) as db:
        yield {"sume": sume, "db": db}


app = FastAPI(lifespan=lifespan)


@app.post("/{tenant}/orders/{order_id}", status_code=202)
async def place_order(tenant: str, order_id: int, prompt: str, request: Request):
    body = {"model": "seedance-2.5", "prompt": prompt, "webhook_url": WEBHOOK_URL}
    with sume_transport.operation(f"{tenant}/order-{order_id}"):
        response = await request.state.sume.post("/v1/video-router/generate", json=body)
    await request.state.db.set(f"order:{tenant}:{order_id}", response.extensions["sume"].job_id)


@app.post("/hooks/sume", status_code=204)
async def job_ended(request: Request):
    body = await request.body()
    try:
        job = await sume_transport.read_webhook_async(body, request.headers, journal=REDIS_URL)
    except sume_transport.InvalidWebhook as error:
        logging.warning("%s", error)
        raise HTTPException(400) from error
    if job.status == "unknown":
        return
    ending = {"status": job.status, "files": [file["url"] for file in job.artifacts]}
    if job.status == "failed":
        ending["next_step"] = sume_transport.next_step(job.error)
    await request.state.db.set(f"ending:{job.id}", json.dumps(ending))


@app.get("/{tenant}/orders/{order_id}")
async def show_order(tenant: str, order_id: int, request: Request):
    job_id = await request.state.db.get(f"order:{tenant}:{order_id}")
    if job_id is None:
        raise HTTPException(404)
    ending = await request.state.db.get(f"ending:{job_id}")
    return json.loads(ending) if ending else {"status": "running"}
