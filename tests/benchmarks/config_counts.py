"""Holds the parameters that coursekit counts from a config.json to those of the model that transformers builds from it.

    python tests/benchmarks/config_counts.py [--vary] [--save] [CONFIG.json ...]

It needs transformers, which the course does not depend on. Models are built on the meta device, so nothing is
downloaded or allocated. Without files it tries the configs in tests/specs/transformers_counts.json, and `--save`
records their counts there. `--vary` also changes each number and switch of each family in turn.
"""

import argparse
import copy
import json
import sys
import warnings
from pathlib import Path

import torch
import transformers

from coursekit.errors import InputError
from coursekit.specs.model_config import shape_of

COUNTS = Path(__file__).parents[1] / "specs" / "transformers_counts.json"
TOLERANCE = 0.001


def their_config(config):
    config = json.loads(json.dumps(config).replace('"kimi_k2"', '"deepseek_v3"'))
    return transformers.AutoConfig.for_model(**config)


def theirs(config):
    """The language model's weights, with an output layer unless it is tied."""
    whole = their_config(copy.deepcopy(config))
    text = whole.get_text_config()
    with torch.device("meta"):
        if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(text).num_parameters()
        tied = getattr(whole, "tie_word_embeddings", False)
        return (
            transformers.AutoModel.from_config(text).num_parameters() + (not tied) * text.vocab_size * text.hidden_size
        )


def variations(config):
    """The config as transformers saves it; then a shallow model of the family, with one setting changed."""
    yield "saved", json.loads(their_config(config).to_json_string())
    config = json.loads(their_config(config).to_json_string(use_diff=False))
    config = {key: value for key, value in config.items() if not isinstance(value, list) and key != "per_layer_config"}
    config |= {key: 6 for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers") if key in config}
    for key, value in config.items():
        if (
            isinstance(value, int)
            and not key.endswith("_id")
            and not key.startswith(("output_", "return_", "use_cache", "is_"))
        ):
            yield key, config | {key: not value if isinstance(value, bool) else 2 * value or 2}


def error(name, config, expected):
    try:
        found = shape_of(config, name).parameters / expected - 1
    except InputError as refusal:
        print(f"{name}: refused: {refusal}")
        return 0
    if abs(found) > TOLERANCE:
        print(f"{name}: {found:+.2%} against {expected:,}")
    return abs(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--vary", action="store_true")
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    saved = json.loads(COUNTS.read_text())["models"]
    configs = {path.name: json.loads(path.read_text()) for path in options.files}
    configs = configs or {name: entry["config"] for name, entry in saved.items()}
    if options.vary:
        families = [name for name, config in configs.items() if name == config["model_type"]]
        configs |= {f"{name}, {key}": each for name in families for key, each in variations(configs[name])}
    errors = []
    for name, config in configs.items():
        try:
            expected = theirs(config)
        except Exception as failure:  # each family has its own ways to reject a config
            if ", " not in name:
                print(f"{name}: transformers cannot build it: {failure!r:.80}")
            continue
        errors.append(error(name, config, expected))
        if name in saved:
            saved[name]["parameters"] = expected
    if options.save:
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in saved.items())
        COUNTS.write_text(f'{{"transformers": "{transformers.__version__}", "models": {{\n{lines}\n}}}}\n')
    print(f"{len(errors):,} configs, transformers {transformers.__version__}: the largest error is {max(errors):.3%}.")
    return max(errors) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
