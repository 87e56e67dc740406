import sys

from torch import tensor

import sample
from support import show
from support.text.tokenizer import BPE


def test_repeats_are_marked():
    assert show.marked(show.repeats("a b c d x a b c d y")) == "a b c d x [a b c d] y"


def test_a_character_of_several_tokens_is_drawn_whole_and_a_mask_is_a_blank():
    film = show.Film("model", BPE(257).pieces, 2)
    (ids,) = BPE(257).encode(["第a"])
    film(tensor([[*ids[:3], -1]]))
    film(tensor([ids]))
    assert [show.marked(spans) for _, spans in film.frames] == ["第 _", "第[a]"]


def test_show_redraws_on_a_terminal_and_saves_a_gif(runs, capsys, monkeypatch):
    from PIL import Image

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    sample.main([f"--ckpt={runs['duo']}", "--steps=3", "--show", "--gif=a.gif"])
    assert "step 3 of 3" in capsys.readouterr().out and Image.open("a.gif").n_frames == 3


def test_the_users_own_brackets_are_left_alone():
    assert show.marked(show.repeats("[1] [2] a b c d a b c d")) == "[1] [2] a b c d [a b c d]"


def test_repeats_are_marked_in_a_script_without_spaces():
    assert show.marked(show.repeats("很久以前有，很久以前")) == "很久以前有，[很久以前]"
