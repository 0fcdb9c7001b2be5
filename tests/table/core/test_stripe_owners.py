from headrace import Table
from headrace.table.core.fence import ShardFence
from headrace.table.core.transaction import transact
from support.resharding import reshard
from support.tables import open_view


def test_a_group_that_commits_one_stripe_takes_its_whole_shard(path):
    Table.create(path, key="id", shards=2).upsert([{"id": 1}])
    view = open_view(path)
    apart = view.state.advanced("source", {0: (2,), 1: (1,)}, {})
    transact(view, lambda transaction: transaction.commit("SET POSITION", state=apart))
    reshard(path, 1, rewrite=False)
    view.catch_up()

    state = ShardFence(view, 3, lambda: [0]).claim().applied_to(view.state, [1])

    assert [state.shard(stripe).owner for stripe in range(view.definition.stripes)] == [3, 3]
