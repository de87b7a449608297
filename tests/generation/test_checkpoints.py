"""What surrounds a checkpoint's export. `scripts/check_pytorch_models.py` checks the export."""

import onnx
import pytest

import tilefit
from support.language_models import write_folder
from tilefit.generation import checkpoint


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    path = write_folder(tmp_path / "model", "optimum")
    (path / "model.onnx").rename(path / "model.safetensors")
    return path


def test_it_names_the_packages_that_it_needs(folder, monkeypatch):
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: None)
    for source in (folder, "owner/model"):
        with pytest.raises(tilefit.Error, match="pip install torch transformers"):
            tilefit.load_generator(source)
    for mistyped in ("model/missing", "modle/small"):
        with pytest.raises(tilefit.Error, match="no such folder"):
            tilefit.load_generator(mistyped)


def test_it_is_exported_again_only_when_it_has_changed(folder, monkeypatch):
    exports = []

    def export(path):
        exports.append(path)
        model = onnx.load_from_string((path / "model.safetensors").read_bytes())
        text = onnx.printer.to_text(model).replace("past_key_values.", "past_")
        return onnx.parser.parse_model(text.replace("present.", "present_"))

    monkeypatch.setattr(checkpoint, "_read", export)
    monkeypatch.setattr(checkpoint, "find_spec", lambda name: True)
    monkeypatch.setattr(checkpoint, "version", lambda name: "1")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: folder)
    replies = [
        tilefit.load_generator(source).generate("Hi", max_tokens=5).read()
        for source in (folder, "owner/model")
    ]
    assert (replies[0], len(exports)) == (replies[1], 1)
    (folder / "config.json").write_text('{"n_positions": 99}')
    tilefit.load_generator(folder)
    assert len(exports) == 2
    other = onnx.load(folder / "model.safetensors")
    other.doc_string = "retrained"
    onnx.save(other, folder / "new.safetensors")
    tilefit.load_generator(folder)
    (folder / "model.safetensors").rename(folder / "backup.safetensors")
    (folder / "new.safetensors").rename(folder / "model.safetensors")
    tilefit.load_generator(folder)  # the same contents in the same order, under other names
    assert len(exports) == 4
