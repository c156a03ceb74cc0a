"""A rerun reads its finished jobs through the list, where that saves requests."""

import math
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import sume_transport
from sume_transport import replay
from sume_transport.testing import Sandbox, faults

from ..support import AUTH, FOX, VIDEO, http, job_id, readings, skip

SCENES = [{"prompt": f"scene {number}"} for number in range(30)]


def film(shop, scenes=SCENES):
    shop.sandbox.requests.clear()
    with replay("film"):
        return [sume_transport.run(shop.client, VIDEO, json=scene) for scene in scenes]


def others_make_jobs(sandbox, count):
    for _ in range(count):
        sandbox.begin("POST", "https://api.sume.com" + VIDEO, AUTH, b"{}")


def test_a_shop_of_60_products_is_rerun_with_a_check_each_and_a_few_reads(sandbox, shop):
    photos = [shop.photo(f"product {number}") for number in range(60)]
    first, second = shop.run(*photos), shop.run(*photos)
    assert shop.traffic == {"check": 60, "job": 9, "list": 2}
    assert [(job.raw, job.usd) for job in second] == [(job.raw, job.usd) for job in first]
    assert sandbox.charges == 120


def test_a_few_jobs_are_simply_read(shop):
    film(shop, SCENES[:4])
    film(shop, SCENES[:4])
    assert shop.traffic == {"job": 4}


def test_newer_jobs_add_a_fifth_at_most(sandbox, shop):
    film(shop)
    others_make_jobs(sandbox, 1000)
    film(shop)
    assert shop.traffic == {"job": 30, "list": 6}


@readings(list_has_usage=(False,))
def test_a_row_that_lacks_something_stands_in_for_nothing(sandbox, shop):
    film(shop)
    others_make_jobs(sandbox, 100)
    assert all(job.raw["usage_summary"]["final"] for job in film(shop))
    assert shop.traffic == {"job": 30, "list": 1}


@pytest.mark.parametrize("fault", [faults.reply(503), faults.reply(200), faults.drop_request()])
def test_a_list_that_fails_is_not_asked_again(sandbox, shop, fault):
    film(shop)
    sandbox.play(fault, on="list")
    assert all(job.replayed for job in film(shop))
    assert shop.traffic == {"job": 30, "list": 1}


def test_a_job_that_has_not_completed_is_read_each_time(sandbox, shop):
    film(shop)
    sandbox.job_seconds = math.inf
    with replay("film"):
        for scene in SCENES:
            shop.client.post(VIDEO, json=scene)
        for _ in range(2):
            running = shop.client.post(VIDEO, json=FOX, extensions={"sume": {"step": "fox"}})
        sandbox.finish()
        ended = shop.client.post(VIDEO, json=FOX, extensions={"sume": {"step": "fox"}})
    assert [each.json()["data"]["terminal"] for each in (running, ended)] == [False, True]


def test_a_page_is_believed_for_five_minutes(sandbox, shop):
    film(shop)
    with replay("film"):
        for scene in SCENES[:-1]:
            shop.client.post(VIDEO, json=scene)
        sandbox.forget_job(sandbox.ledger[-1].id)
        sandbox.readings = type(sandbox.readings)(key_lifetime=0)
        skip(300)
        assert job_id(shop.client.post(VIDEO, json=SCENES[-1])) == sandbox.ledger[30].id


def test_one_accounts_page_does_not_serve_another(sandbox, shop):
    film(shop)
    other = shop.connect({"x-api-key": Sandbox.OTHER_API_KEY})
    with replay("film"):
        for scene in SCENES[:-1]:
            shop.client.post(VIDEO, json=scene)
        assert job_id(other.post(VIDEO, json=SCENES[-1])) == sandbox.ledger[30].id


def test_threads_share_a_page(sandbox, shop):
    first = [job.id for job in film(shop)]
    sandbox.requests.clear()
    with replay("film"), ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda scene: shop.client.post(VIDEO, json=scene), SCENES))
    assert list(map(job_id, responses)) == first
    assert shop.traffic["list"] == 1
    assert shop.traffic["job"] <= 8


@pytest.mark.anyio
async def test_tasks_share_pages_and_an_earlier_link(sandbox, shop):
    client, photos = shop.connect(kind=http.AsyncClient), [shop.photo(str(n)) for n in range(20)]

    async def product(photo):
        link = await sume_transport.upload_async(client, photo)
        job = await sume_transport.run_async(client, VIDEO, json={"image_url": link})
        await sume_transport.download_async(client, job, photo.with_suffix(".mp4"))

    for _ in range(2):
        others_make_jobs(sandbox, 100)
        sandbox.requests.clear()
        with replay("film"):
            async with anyio.create_task_group() as tasks:
                for photo in photos:
                    tasks.start_soon(product, photo)
    assert shop.traffic.keys() == {"check", "list", "job"}
    assert (shop.traffic["check"], shop.traffic["list"]) == (20, 2)
    assert shop.traffic["job"] <= 9
    assert sandbox.charges == 220
