from headrace.backoff import Backoff


def test_pauses_grow_up_to_the_limit_however_many_the_failures():
    doubling = Backoff(first_seconds=0.5, seconds_max=3)

    assert [doubling.seconds(failures) for failures in (1, 2, 3, 4, 10**6)] == [0.5, 1, 2, 3, 3]
    assert Backoff(first_seconds=2, seconds_max=60, growth=1.5).seconds(3) == 4.5


def test_jitter_shortens_a_pause_by_at_most_its_share():
    backoff = Backoff(first_seconds=4, seconds_max=4, jitter=0.25)

    pauses = [backoff.seconds(1) for _ in range(1000)]

    assert 3 <= min(pauses) < 3.5 < max(pauses) <= 4
