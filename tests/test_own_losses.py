"""Terms of the user's own in a recipe."""

import json

import pytest
import torch
from test_training import SMALL, files, same_weights

import scit
from scit import InputError
from scit.training.loop import train
from scit.training.recipes import read_recipe
from scit.training.updates import loss_terms, start_run

RECIPE = SMALL | {"objective": "answer", "losses": {"my_terms:term": 0.5}}


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Write the body of `term`, in a module of the working directory."""
    monkeypatch.chdir(tmp_path)

    def define(body, before=""):
        text = f"import torch\n{before}\ndef term(batch):\n    {body}\n"
        (tmp_path / "my_terms.py").write_text(text)

    return define


@pytest.mark.parametrize("objective", ["codi", "simcot", "coconut"])
def test_a_term_sees_the_models_own_states(define, objective):
    define("term.batch = batch; return batch.latents.square().mean()")
    run = start_run(read_recipe(RECIPE, objective=objective), "cpu")
    terms = loss_terms(run, 5, last_stage=True)
    batch, model = run.own[0].function.batch, run.model
    embed = model.lm.get_input_embeddings()
    assert batch.update == 5 and batch.latents.shape == (4, 2, 16)
    assert terms["term"] == batch.latents.square().mean()
    for row, problem in enumerate(batch.problems):
        x = embed(torch.tensor([model.prompt_ids(problem.prompt)]))
        for step in range(model.steps):
            hidden = model.lm.base_model(inputs_embeds=x)[0][:, -1]
            x = torch.cat([x, model.projection(hidden)[None]], 1)
            torch.testing.assert_close(batch.hidden[row, step], hidden[0], atol=1e-4, rtol=0)
            torch.testing.assert_close(batch.latents[row, step], x[0, -1], atol=1e-4, rtol=0)
        x = torch.cat([x, embed(torch.tensor([model.lead_ids()]))], 1)
        states = model.lm.base_model(inputs_embeds=x, output_hidden_states=True).hidden_states
        theirs = torch.stack(states)[:, 0, -1]
        torch.testing.assert_close(batch.answer_states[row], theirs, atol=1e-4, rtol=0)


def test_a_term_teaches_by_its_weight_and_is_recorded(define, tmp_path):
    define("return batch.latents.square().mean()", before="torch.rand(9)")
    logged = train(RECIPE, "logged", losses={"my_terms:term": 0})
    taught = train(RECIPE, "taught")
    train(RECIPE, "without", losses={})
    assert same_weights(tmp_path / "logged", tmp_path / "without")
    assert taught["term"].iloc[-1] < logged["term"].iloc[-1]
    record = json.loads((tmp_path / "taught/scit.json").read_text())["record"]
    assert record["recipe"]["losses"] == {"my_terms:term": 0.5}
    (tmp_path / "my_terms.py").unlink()
    train(SMALL, "continued", model=None, init="taught")  # a checkpoint imports nothing


@pytest.mark.parametrize("edited", ["my_terms.py", "my_scale.py"])
def test_an_edited_term_is_another_run(define, tmp_path, edited):
    (tmp_path / "my_scale.py").write_text("SCALE = 1\n")
    define("return torch.tensor(SCALE * 1.0)", before="from my_scale import SCALE")
    recipe = RECIPE | {"updates": 1}
    assert train(recipe, "out")["term"].item() == 1
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("1", "2"))
    with pytest.raises(InputError, match="differs in its code of my_terms:term"):
        train(recipe, "out")
    assert train(recipe, "out", overwrite=True)["term"].item() == 2


def test_a_term_with_weights_has_them_trained(define, tmp_path):
    (tmp_path / "my_terms.py").write_text(
        "import torch\n"
        "class Far(torch.nn.Linear):\n"
        "    def forward(self, batch):\n"
        "        return (self.bias - 5).square()\n"
        "term = Far(1, 1)\n"
    )
    first, second = train(RECIPE, "first"), train(RECIPE, "second")
    assert first["term"].diff().max() < 0 and first.equals(second)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return batch.latents", r"gave a \[4, 2, 16\] tensor"),
        ("pass", "gave NoneType"),
        ("return float('inf')", "gave inf"),
        ("return batch.latents[:, 7].mean()", "raised IndexError in my_terms.py, line 4"),
        ("return (", "raised SyntaxError"),
    ],
)
def test_a_faulty_term_is_named_before_anything_is_replaced(define, tmp_path, body, message):
    define(body)
    train(SMALL, "out", updates=1)
    before = files(tmp_path / "out")
    with pytest.raises(InputError, match=f"my_terms:term {message}"):
        train(RECIPE, "out", overwrite=True)
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("late", ["x * torch.nan", "(x * 0).sqrt()"])
def test_a_term_that_fails_late_keeps_the_model(define, tmp_path, late):
    define(f"x = batch.latents.mean(); return x if batch.update < 3 else {late}")
    with pytest.raises(InputError, match="update 4.*my_terms:term.*update-000003"):
        train(RECIPE, "out")
    kept = scit.load(tmp_path / "out/checkpoints/update-000003")
    assert all(weight.isfinite().all() for weight in kept.lm.parameters())


def test_a_model_that_cannot_be_stored_is_refused_before_it_is_trained(define, tmp_path):
    (tmp_path / "my_models.py").write_text(
        "import dataclasses, scit, torch\n"
        "def plain():\n"
        "    return scit.load('tiny-natural')\n"
        "def stepped():\n"
        "    return dataclasses.replace(plain(), projection=torch.nn.Tanh())\n"
        "def hooked():\n"
        "    model = plain()\n"
        "    model.lm.transformer.h[0].mlp.register_forward_hook(lambda *given: given[2] * 2)\n"
        "    return model\n"
    )
    for name in ("stepped", "hooked"):
        with pytest.raises(InputError, match="a checkpoint cannot hold"):
            train(SMALL, "out", model=None, init=f"my_models:{name}")
    assert len(train(SMALL, "out", model=None, init="my_models:plain", updates=1)) == 1


def test_coconuts_first_stage_has_no_term_and_a_term_without_gradient_is_noticed(define, caplog):
    define("return batch.latents.mean().item()")
    log = train(RECIPE, "out", objective="coconut", curriculum=0.9)
    assert log["term"].isna().tolist() == [True, False, False]
    assert "my_terms:term has no gradient" in caplog.text


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (["my_terms:term"], "give each term a weight"),
        ({"term": 1}, "write my:smooth"),
        ({"my_terms:accuracy": 1}, "already has a column"),
        ({"a:term": 1, "b:term": 1}, "already has a column"),
        ({"my_terms:other": 1}, "has no function 'other'"),
        ({"absent_terms:term": 1}, "Cannot import"),
    ],
)
def test_a_term_that_cannot_be_found_is_refused(define, losses, message):
    define("return 0")
    with pytest.raises(InputError, match=message):
        train(RECIPE, "out", losses=losses)
