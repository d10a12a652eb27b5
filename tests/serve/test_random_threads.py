"""Random sends, retries, decisions and outages on one thread, across two workers."""

import random

import pytest

from espy import ProviderError
from espy.conversations import Conversations
from espy.serve import create_app
from tests.serve.threads import Caller, Run, Shop, answer, anyone


@pytest.mark.parametrize("seed", range(6))
async def test_no_message_is_lost_or_doubled_and_only_approved_calls_run(tmp_path, seed):
    rng = random.Random(seed)
    shop = Shop()
    stores = [Conversations(tmp_path / "chat.db") for _ in range(2)]
    workers = [Caller(create_app(shop.agent, conversations=each, may_approve=anyone)) for each in stores]
    await workers[0].run("hello", id="hello")
    sent = ["hello"]
    kept = ["hello"]
    interrupts = {}  # The order of each call that has ever waited.
    decided = {}

    for step in range(30):
        caller = rng.choice(workers)
        shop.error = ProviderError("Down.") if rng.random() < 0.25 else None
        if interrupts and rng.random() < 0.4:
            id = rng.choice(list(interrupts))
            is_approved = rng.random() < 0.7
            response = await caller.post(resume=answer(id, approved=is_approved))
            assert response.status_code == (409 if id in decided else 200)
            decided.setdefault(id, is_approved)
        else:
            text = rng.choice(
                [f"say {step}", f"refund {step}", f"refund {step} {step + 100}", rng.choice(sent)]
            )
            sent.append(text)
            response = await caller.post(text, id=text)
            if shop.error is None and text not in kept:
                kept.append(text)

        thread = await rng.choice(workers).thread()
        if response.status_code == 200:
            run = Run(response.text)
            assert run.outcome == "provider_error" or run.events[-2]["messages"] == thread["messages"]
        interrupts |= {each["id"]: each["metadata"]["args"]["order"] for each in thread["pending"]}
        assert [each["content"] for each in thread["messages"] if each["role"] == "user"] == kept
        assert {each["id"] for each in thread["pending"]} == interrupts.keys() - decided.keys()
        assert shop.refunded == [interrupts[id] for id, is_approved in decided.items() if is_approved]
    for store in stores:
        store.close()
