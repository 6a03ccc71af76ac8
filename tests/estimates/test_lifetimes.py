"""A device's peak, from the lifetimes of buffers."""

from replicate.estimates.lifetimes import Holdings, Launch, Purpose, Result, Timeline

ANY, WEIGHTS = Purpose("activations"), {"GPU:0": Holdings({Purpose("weights"): 1})}


def peak(*launches, kept=()):
    return Timeline(launches, WEIGHTS, kept).peaks()["GPU:0"].total()


def step(read, made, size, in_place=False, shares=()):
    return Launch("GPU:0", list(read), [Result(made, size, ANY, list(shares))], in_place)


def test_a_buffer_is_freed_after_its_last_reader_unless_it_is_kept():
    chain = step("", "a", 10), step("a", "b", 20), step("b", "c", 40)
    assert (peak(*chain), peak(*chain, kept="a")) == (61, 71)


def test_a_view_keeps_its_source():
    assert peak(step("", "a", 10), step("a", "v", 0, shares="a"), step("v", "c", 40)) == 51


def test_a_kernel_writes_over_an_input_only_if_nothing_reads_it_later():
    chain = step("", "a", 10), step("a", "b", 10, in_place=True)
    assert (peak(*chain), peak(*chain, step("ab", "c", 0))) == (11, 21)


def test_the_batch_may_grow_until_any_moment_is_full():
    early = Launch("GPU:0", [], [Result("a", 10, ANY, grows=True)])
    late = Launch("GPU:0", [], [Result("b", 1, ANY, grows=True), Result("c", 40, ANY)])
    timeline = Timeline([early, late], WEIGHTS)
    assert [timeline.growth("GPU:0", room) for room in (40, 43, 101)] == [0, 2, 10]
    assert timeline.growth("GPU:0", 101, reserved=10) == 5
