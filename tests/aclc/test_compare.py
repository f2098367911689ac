import csv
import json

import pytest
import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.callbacks.base import default_callbacks

from ultralytics_aclc.compare import rows
from ultralytics_aclc.compare.__main__ import main


@pytest.mark.parametrize("row", sorted({*rows.TABLES["ablation"], *rows.TABLES["losses"]}))
def test_every_row_of_the_papers_tables_has_its_parts_and_takes_a_step(row, random_batch):
    model = DetectionModel(rows.build_model_yaml(row), nc=3, verbose=False)
    model.args = get_cfg()
    model(random_batch())[0].sum().backward()
    kinds = [type(module).__name__ for module in model.modules()]
    depthwise = any(getattr(module, "groups", 1) > 1 for module in model.model[3].modules())
    assert (depthwise, kinds.count("CEM"), kinds.count("CAFGM")) == (
        "lcm" in row,
        2 * ("cem" in row),
        4 * ("cafgm" in row),
    )
    loss = getattr(model.criterion.bbox_loss, "name", "ciou")
    assert loss == {"inner": "inner-ciou", "siou": "siou", "diou": "diou"}.get(row.split("+")[-1], "ciou")


def test_the_last_row_of_the_ablation_is_aclc():
    def build_state(row):
        torch.manual_seed(0)
        return DetectionModel(rows.build_model_yaml(row), verbose=False).state_dict()

    torch.testing.assert_close(build_state(rows.TABLES["ablation"][-1]), build_state("aclc"))


@pytest.mark.slow
def test_a_killed_comparison_with_p2_resumes_and_never_mixes_settings(tiny_data, tmp_path, monkeypatch):
    out, epochs = tmp_path / "сравнение 1", []
    command = ["--data", str(tiny_data()), "--rows", "aclc-p2,yolo11n+siou", "--out", str(out), "imgsz=64", "batch=4"]

    def note_and_die_once(trainer):
        epochs.append((trainer.save_dir.name, trainer.epoch))
        if len(epochs) == 4:
            trainer.last.write_bytes(trainer.last.read_bytes()[:1000])  # as if killed while saving
            raise KeyboardInterrupt

    monkeypatch.setitem(default_callbacks, "on_train_epoch_end", [note_and_die_once])
    with pytest.raises(SystemExit):
        main([*command, "epochs=2"])
    main([*command, "epochs=2"])
    assert epochs == [("aclc-p2-seed0", 0), ("aclc-p2-seed0", 1), *[("yolo11n+siou-seed0", n) for n in (0, 1, 1)]]

    with (out / "table.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [(row["Model"], row["Parameters (M)"]) for row in table] == [("aclc-p2", "0.66"), ("yolo11n+siou", "2.59")]
    assert table[0]["mAP_large"] == "n/a" and float(table[0]["ms"]) > 0
    score = out / "aclc-p2-seed0" / "score.json"
    score.write_text(json.dumps({**json.loads(score.read_text()), "mAP": 12.345}))
    main([*command, "epochs=2"])
    assert "| aclc-p2 | 12.35 |" in (out / "table.md").read_text() and len(epochs) == 5
    with pytest.raises(SystemExit, match="another job, with epochs=2"):
        main([*command, "epochs=3"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--rows", "yolo11n+cbam"], "cbam"),
        (["--rows", "yolo11n+inner+siou"], "only one"),
        (["--rows", "nothing"], "nothing.yaml"),
        (["--rows", "aclc,aclc.yaml"], "same name"),
        (["--recipe", "absent.yaml"], "absent.yaml"),
        (["epoch=3"], "epoch"),
        (["seed=3"], "--seeds"),
        (["--rows", "aclc", "split=test"], "no test split"),
    ],
)
def test_bad_input_stops_before_any_training(words, message, tiny_data, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["--data", str(tiny_data()), "--out", str(tmp_path / "out"), *words])
    assert not (tmp_path / "out").exists()
