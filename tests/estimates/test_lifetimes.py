"""A device's peak, from the lifetimes of buffers."""

from replicate.estimates.lifetimes import Holdings, Launch, Purpose, Result, peaks

ANY = Purpose("activations")


def peak(*launches, kept=()):
    return peaks(launches, {"GPU:0": Holdings({Purpose("weights"): 1})}, kept)["GPU:0"].total()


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
