from stoker.fetch.create import Creation, create_model
from stoker.models.model import ModelfileInstructions
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.ggufs import model


def test_a_missing_base_is_pulled(hub):
    hub.push("Org/Repo", {"m-Q4_K_M.gguf": model(1)})
    creation = Creation(
        base="hf.co/Org/Repo", instructions=ModelfileInstructions(system="Be brief.")
    )
    made = create_model("mine", creation, load_settings(), ignore_progress)
    assert made.weights == Store(load_settings().paths).find(made.parent).weights
    assert made.weights[0].read_bytes() == model(1)
