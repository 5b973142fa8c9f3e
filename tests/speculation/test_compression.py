from hypothesis import given
from hypothesis import strategies as st

from spectre.speculation.proposers.remote.compression import choose_cut


def test_a_share_keeps_half_of_it_at_each_end():
    assert choose_cut(1000, 1000, 8000, 0.1, slow=False) == (50, 900)
    assert choose_cut(1000, 1200, 8000, 0.1, slow=False) == (50, 900)


def test_a_short_prompt_is_kept_whole():
    assert choose_cut(200, 200, 8000, 0.1, slow=True).dropped == 0


def test_auto_cuts_only_where_drafting_is_slow_or_the_window_short():
    assert choose_cut(6000, 6000, 8000, None, slow=False).dropped == 0
    assert choose_cut(900, 900, 8000, None, slow=True).dropped == 0
    assert choose_cut(6000, 6000, 8000, None, slow=True) == (1500, 3000)
    assert choose_cut(6000, 6000, 4000, None, slow=False) == (1500, 3000)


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
