import itertools

from hypothesis import given
from hypothesis import strategies as st

from spectre.speculation.proposers.remote.compression import choose_cut


def test_a_share_keeps_half_of_it_at_each_end():
    assert choose_cut(1000, 1000, 8000, 0.1, slow=False) == (50, 900)
    assert choose_cut(1000, 1200, 8000, 0.1, slow=False) == (50, 900)


def test_a_short_prompt_is_kept_whole():
    assert choose_cut(200, 200, 8000, 0.1, slow=True).dropped == 0


def test_auto_cuts_a_short_context_only_where_drafting_is_slow_or_the_window_short():
    assert choose_cut(2048, 2048, 2048, None, slow=False).dropped == 0
    assert choose_cut(900, 900, 8000, None, slow=True).dropped == 0
    assert choose_cut(2000, 2048, 8000, None, slow=True) == (512, 976)
    assert choose_cut(2000, 2000, 1000, None, slow=False) == (375, 1250)


def test_a_long_context_is_cut_by_its_length_alone():
    assert choose_cut(6000, 6000, 8192, None, slow=True).dropped == 0
    for prompt, length, slow in itertools.product((10, 6145), (6145, 8192), (False, True)):
        assert choose_cut(prompt, length, 4096, None, slow=slow) == (1024, 4096)


def test_a_growing_text_is_read_again_only_in_part():
    cuts = {length: choose_cut(10, length, 4096, None, slow=False) for length in range(2049, 32001)}
    assert all(2048 < length - dropped <= 4096 for length, (_, dropped) in cuts.items())
    moves = [length for length, cut in cuts.items() if cut != cuts.get(length - 1, cut)]
    read_again = sum(length - sum(cuts[length]) for length in moves)
    assert 0 < read_again < 32000 / 2


@given(
    st.integers(1, 9000),
    st.integers(0, 9000),
    st.integers(8, 9000),
    st.none() | st.floats(1e-6, 1),
    st.booleans(),
)
def test_what_is_kept_fits_and_ends_with_the_last_token(prompt, answer, room, keep, slow):
    length = prompt + answer
    head, dropped = choose_cut(prompt, length, room, keep, slow=slow)
    assert 0 < length - dropped <= room
    assert 0 <= head <= head + dropped < length
