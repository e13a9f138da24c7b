"""Gives xgrammar, llguidance, outlines and lm-eval an accelerated and an untouched tokenizer.

pip install xgrammar llguidance outlines lm-eval accelerate
python -m tools.integrations.check_libraries
"""

import llguidance
import llguidance.hf
import llguidance.numpy
import outlines
import torch
import transformers
import xgrammar
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import gputok
from tools.integrations.common import LONG_TEXT, compare, model_argument

PATTERN = r"(yes|no), [0-9]{2}"


def with_xgrammar(tokenizer, model):
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_regex(PATTERN))
    mask = xgrammar.allocate_token_bitmask(1, info.vocab_size)
    matcher.fill_next_token_bitmask(mask)
    return info.dump_metadata(), info.decoded_vocab, mask.tolist()


def with_llguidance(tokenizer, model):
    converted = llguidance.hf.from_tokenizer(tokenizer)
    matcher = llguidance.LLMatcher(converted, llguidance.LLMatcher.grammar_from_regex(PATTERN))
    mask = llguidance.numpy.allocate_token_bitmask(1, converted.vocab_size)
    llguidance.numpy.fill_next_token_bitmask(matcher, mask)
    return converted.tokenize_str(LONG_TEXT), mask.tolist()


def with_outlines(tokenizer, model):
    generate = outlines.from_transformers(model, tokenizer)
    return generate(LONG_TEXT[:2000], outlines.types.Regex(PATTERN), max_new_tokens=10, do_sample=False)


def with_lm_eval(tokenizer, model):
    harness, context = HFLM(model, tokenizer=tokenizer, backend="causal"), LONG_TEXT[:1500]
    scores = harness.loglikelihood([Instance("loglikelihood", {}, (context, " yes"), 0)], disable_tqdm=True)
    request = Instance("generate_until", {}, (context, {"until": ["\n"], "max_gen_toks": 4}), 0)
    return harness.tok_encode(LONG_TEXT), scores, harness.generate_until([request], disable_tqdm=True)


CHECKS = {
    "xgrammar": ("the vocabulary and a token mask", with_xgrammar),
    "llguidance": ("ids and a token mask", with_llguidance),
    "outlines": ("constrained generation", with_outlines),
    "lm_eval": ("ids, log-likelihoods and generation", with_lm_eval),
}


def main() -> None:
    name = model_argument(__doc__)
    plain, fast = (transformers.AutoTokenizer.from_pretrained(name) for _ in range(2))
    gputok.accelerate(fast)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(plain), eos_token_id=plain.eos_token_id, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    for package, (what, check) in CHECKS.items():
        compare(package, what, check(fast, model), check(plain, model))
    report = gputok.acceleration_report(fast)
    compare("transformers", f"{report.accelerated} calls ran on gputok", report.accelerated > 0, True)


if __name__ == "__main__":
    main()
