"""PaddleOCR's own heads, built from its own configs, on a new dictionary.

Its decoders say which row stands for which token, so the table of special tokens is checked
against them, and not against itself.
"""

import copy
import os
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml
from pretrained.pretrained_models import holding, values
from suites.suite_runs import draw, python

from ppckpt import load_pretrained, open_checkpoint

OLD, CHANGED, REORDERED = "abcdefg", "gxcaybzw", "cabgfed"
CONFIGS = [
    "PP-OCRv3/PP-OCRv3_mobile_rec",
    "PP-OCRv4/PP-OCRv4_mobile_rec",
    "PP-OCRv5/PP-OCRv5_mobile_rec",
    "ch_PP-OCRv2/ch_PP-OCRv2_rec",
    "rec_mv3_none_bilstm_ctc",
    "rec_mv3_tps_bilstm_att",
    "rec_mtb_nrtr",
    "rec_r31_sar",
    "rec_r31_robustscanner",
    "rec_r32_gaspin_bilstm_att",
    "rec_r45_abinet",
    "rec_r45_visionlan",
    "rec_r50_fpn_srn",
    "rec_resnet_rfl_att",
    "rec_resnet_stn_bilstm_att",
    "rec_satrn",
    "rec_svtrnet_cppd_base_en",
    "rec_vit_parseq",
    "rec_vitstr_none_ce",
    "rec_efficientb3_fpn_pren",
]
GUIDING_HEADS = {"sar_head": "SARLabelDecode", "gtc_head": "NRTRLabelDecode"}

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout(monkeypatch):
    if not (folder := os.environ.get("PPCKPT_PADDLEOCR")):
        pytest.skip("PPCKPT_PADDLEOCR does not name a checkout of PaddleOCR")
    monkeypatch.syspath_prepend(folder)
    return Path(folder)


class Recognizer:
    """A config's head on a dictionary, sized as PaddleOCR's `tools/train.py` sizes it."""

    def __init__(self, config, characters, folder, space=True):
        from ppocr.modeling.backbones.rec_vitstr import ViTSTR
        from ppocr.modeling.heads import build_head

        self.dictionary = folder / f"{characters}.txt"
        self.dictionary.write_text("\n".join(characters) + "\n")
        self._decoder, self._space = config["PostProcess"]["name"], space
        head, count = copy.deepcopy(config["Architecture"]["Head"]), len(self.tokens(""))
        head |= {"in_channels": 64, "out_channels": count}
        if head["name"] == "MultiHead":
            extra = {"CTCLabelDecode": 0, "SARLabelDecode": 2, "NRTRLabelDecode": 3}
            head["out_channels_list"] = {name: count + more for name, more in extra.items()}
        if head["name"] == "SATRNHead":
            head["dec_cfg"] |= {"num_classes": count, "padding_idx": count - 1}
        if head["name"] == "RobustScannerHead":
            head |= {"start_idx": count - 2, "padding_idx": count - 1}
        for sizes in (head, head.get("enc_cfg", {}), head.get("dec_cfg", {})):
            sizes |= {key: 1 for key in sizes if key.startswith(("n_layers", "num_e", "num_d"))}
        self.model = holding(head=build_head(head))
        if config["Architecture"]["algorithm"] == "ViTSTR":
            self.model.add_sublayer("backbone", ViTSTR(depth=1))
        for tensor in self.model.parameters():
            if len(tensor.shape) == 1:  # Biases start as zeros, which would hide a wrong row.
                tensor.set_value(paddle.rand(tensor.shape).astype(tensor.dtype))

    def tokens(self, key):
        """What the rows of this weight stand for, from its first token on."""
        from ppocr.postprocess import rec_postprocess

        name = next((GUIDING_HEADS[h] for h in GUIDING_HEADS if h in key), self._decoder)
        tokens = getattr(rec_postprocess, name)(str(self.dictionary), self._space).character
        return ["end", *tokens] if name == "VLLabelDecode" and key else tokens

    def rows(self, key, array, axis):
        """Each row by its token. A row that has none goes by its distance from the tokens."""
        rows, tokens = list(np.moveaxis(array, axis, 0)), self.tokens(key)
        features = len(rows) - len(tokens) if "weight_ih" in key else 0
        names = [*range(-features, 0), *tokens, *range(len(rows))]
        return {name: row.tolist() for name, row in zip(names, rows)}


def read_config(checkout, name):
    return yaml.safe_load((checkout / "configs" / "rec" / f"{name}.yml").read_text("utf-8"))


@pytest.mark.parametrize("name", CONFIGS)
def test_every_token_keeps_its_rows(checkout, tmp_path, name):
    config = read_config(checkout, name)
    source = Recognizer(config, OLD, tmp_path)
    stored, axes = values(source.model), None
    for characters in (CHANGED, REORDERED):
        target = Recognizer(config, characters, tmp_path)
        fresh = values(target.model)
        axes = axes or {
            key: list(np.equal(stored[key].shape, fresh[key].shape)).index(False)
            for key in stored
            if stored[key].shape != fresh[key].shape
        }
        lists = {"labels": target.dictionary, "pretrained_labels": source.dictionary}
        report = load_pretrained(target.model, source.model.state_dict(), strict=True, **lists)
        assert axes and set(report.relabelled) == set(axes)
        for key, array in values(target.model).items():
            if key not in axes:
                assert (array == stored[key]).all(), key
                continue
            learnt = source.rows(key, stored[key], axes[key])
            unlearnt = target.rows(key, fresh[key], axes[key])
            for token, row in target.rows(key, array, axes[key]).items():
                assert row == learnt.get(token, unlearnt[token]), (key, token)


@pytest.mark.parametrize("name", ["rec_mv3_none_bilstm_ctc", "rec_mv3_tps_bilstm_att"])
def test_a_reordered_dictionary_reads_the_same_text(checkout, tmp_path, name):
    config = read_config(checkout, name)
    paddle.seed(0)
    source, target = (Recognizer(config, each, tmp_path) for each in (OLD, REORDERED))
    for tensor in source.model.parameters():
        tensor.set_value(paddle.randn(tensor.shape) / 8)  # More would amplify rounding.
    lists = {"labels": target.dictionary, "pretrained_labels": source.dictionary}
    load_pretrained(target.model, source.model.state_dict(), **lists)
    features, texts = paddle.randn([4, 10, 64]), []
    for each in (source, target):
        each.model.eval()
        texts.append(np.array(each.tokens(""))[each.model(features).argmax(-1).numpy()].tolist())
    assert texts[0] == texts[1] and len(np.unique(texts[0])) > 3


def test_paddleocrs_trainer_fine_tunes_pp_ocrv4_on_a_new_dictionary(checkout, tmp_path):
    """From a plain file with its dictionary named, and from that run with nothing named."""
    config = read_config(checkout, "PP-OCRv4/PP-OCRv4_mobile_rec")
    config["Global"] |= {"use_gpu": False, "distributed": False, "epoch_num": 1}
    config["Optimizer"]["lr"] = {"name": "Const", "learning_rate": 0.0}
    config["Architecture"]["Head"]["head_list"][1]["NRTRHead"]["nrtr_dim"] = 32
    config["Train"]["sampler"] |= {"scales": [[320, 48]], "first_bs": 2}
    for part in (config["Train"], config["Eval"]):
        part["dataset"] |= {"data_dir": ".", "label_file_list": ["words.txt"]}
        part["loader"] |= {"num_workers": 0, "batch_size_per_card": 2}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    draw(tmp_path / "cab.png", (48, 120), 0, text="cab")
    (tmp_path / "words.txt").write_text("cab.png\tcab\n" * 2)

    def train(characters, *options, hooks=True):
        (tmp_path / f"{characters}.txt").write_text("\n".join(characters))
        options += (f"character_dict_path={characters}.txt", f"save_model_dir={characters}")
        words = [checkout / "tools" / "train.py", "-c", "config.yml", "-o"]
        python(*words, *(f"Global.{option}" for option in options), cwd=tmp_path, hooks=hooks)
        weights = open_checkpoint(tmp_path / characters / "latest").weights()
        ctc, guide = (
            weights["head.ctc_head.fc.weight"],
            weights["head.gtc_head.tgt_word_prj.weight"],
        )
        return {
            token: (ctc[:, 1 + place].tolist(), guide[:, 4 + place].tolist())
            for place, token in enumerate(characters + " ")
        }

    first = train(OLD, hooks=False)
    second = train(CHANGED, f"pretrained_model={OLD}/latest", f"pretrained_labels={OLD}.txt")
    assert [token for token in second if second[token] == first.get(token)] == [*"gcab "]
    assert train(CHANGED[::-1], f"pretrained_model={CHANGED}/latest") == second
