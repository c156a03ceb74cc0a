import asyncio

from sume_transport._io import CALLS_A_PASS, stagger


def test_staggered_tasks_keep_their_order_though_more_come_in_each_pass():
    came, went = [], []

    async def submit(passes):
        for _ in range(passes):
            await asyncio.sleep(0)
        came.append(asyncio.current_task())
        await stagger()
        went.append(asyncio.current_task())

    async def main():
        crowd = [submit(0) for _ in range(CALLS_A_PASS + 10)]
        await asyncio.gather(*crowd, *map(submit, range(1, 5)))

    asyncio.run(main())
    assert went == came
