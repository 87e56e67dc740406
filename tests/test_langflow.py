import pytest
from conftest import assert_matches_its_authors, probed, release

import nanodlm
import train
from families import langflow


def test_the_network_and_sampler_match_the_authors():
    assert_matches_its_authors("langflow")


def test_a_release_is_steered_prompted_and_probed_but_not_trained(monkeypatch):
    monkeypatch.setattr(langflow.LangFlow, "STEPS", 4)
    model = nanodlm.load(release("langflow"))
    steered = {"num_samples": 1, "ace_lambda": 5, "direction_samples": 3}
    assert model.sample(**steered)[0].tokens != model.sample(num_samples=1)[0].tokens
    (text,) = model.sample(**steered, prompt="The old <gap:2> said")
    assert text.text.startswith("The old") and " said" in text.text
    drift = probed("drift --ckpt=langflow --num_samples=2 --direction_samples=3")
    assert {row["ace_lambda"] for row in drift} == {0, 2}
    with pytest.raises(ValueError, match="--churn does not apply"):
        model.sample(churn=0.0)
    with pytest.raises(ValueError, match="not trained"):
        train.main(["--init_from=langflow"])
