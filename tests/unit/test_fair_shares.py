"""The arithmetic of fair shares."""

import contextlib
from collections import Counter, deque
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from draftgate.engine.tenants.fairness import insert_in_turn
from draftgate.gateway.buffers import Account, Buffers, Holding
from draftgate.gateway.errors import ApiError


class Queue(deque):
    pass


tenants = st.sampled_from("abc")


@given(st.lists(st.one_of(st.none(), st.tuples(tenants, st.integers(1, 30))), max_size=40))
def test_a_backlog_keeps_its_order_and_delays_a_newcomer_by_one_sequence(events):
    queue, served, sent = Queue(), [], Counter()
    for event in events:
        if event is None:
            served += [queue.popleft() for _ in range(min(5, len(queue)))]
            continue
        tenant, count = event
        for number in range(sent[tenant], sent[tenant] + count):
            insert_in_turn(queue, SimpleNamespace(tenant=tenant, number=number), tenant)
        sent[tenant] += count
    insert_in_turn(queue, light := SimpleNamespace(tenant="light", number=0), "light")
    assert max(Counter(each.tenant for each in list(queue)[: queue.index(light) + 1]).values()) == 1
    for tenant, count in sent.items():
        assert [each.number for each in (*served, *queue) if each.tenant == tenant] == [
            *range(count)
        ]


def test_newcomers_go_first_in_their_order_and_two_backlogs_take_turns():
    def add(names):
        for name in names:
            insert_in_turn(queue, SimpleNamespace(tenant=name), name)

    queue = Queue()
    add("a" * 50)
    early = [queue.popleft() for _ in range(50)][-1]
    add("aaaaa")
    queue.popleft()
    add("bcbbb")
    queue.appendleft(early)  # As vLLM puts back one that it has preempted.
    add("d")
    assert "".join(each.tenant for each in queue) == "abcdabababa"


@given(st.lists(st.tuples(tenants, st.integers(1, 2000)), max_size=60))
def test_buffers_stay_within_their_limit_and_a_small_newcomer_always_fits(requests):
    buffers, ended, accounts = Buffers(8000), [], []

    def hold(tenant, size):
        accounts.append(account := Account(buffers, tenant, lambda: ended.append(tenant)))
        Holding(stack.enter_context(account), "body").resize(size)

    with contextlib.ExitStack() as stack:
        for tenant, size in requests:
            with contextlib.suppress(ApiError):
                hold(tenant, size)
            assert buffers.held == sum(account.size for account in accounts) <= buffers.limit
        hold("light", 1000)
        assert "light" not in ended
    assert (buffers.held, buffers.accounts) == (0, {})


def test_a_tenant_alone_gets_all_the_buffers_and_none_of_its_requests_is_ended():
    buffers, ended = Buffers(8000), []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ApiError):
            while True:
                account = stack.enter_context(Account(buffers, "a", lambda: ended.append(1)))
                Holding(account, "body").resize(500)
        assert (buffers.held, ended) == (7000, [])
