from tests import chaos


async def test_every_promise_holds_under_random_faults(no_credentials):
    done = await chaos.run(actions=300, seed="short", at_once=8)
    assert done.outcomes.total() == 300
    assert done.outcomes["ok"] > 0
    assert len(done.faults) > len(chaos.FAULTS) // 2
