"""Compares vLLM's `--tokenizer-mode gputok` with its `auto` mode. It needs no GPU and no weights.

gputok must be installed, since vLLM finds the plug-in through its entry point.

    pip install vllm .
    python -m tools.integrations.check_vllm
"""

import logging
import logging.handlers
import os
import pickle
from unittest import mock

from tools.integrations.common import LONG_TEXT, compare, model_argument

CHAT = [{"role": "user", "content": LONG_TEXT[:3000]}]


def renderer_for(name: str, mode: str):
    """The object that turns a server's prompts into ids, built from a command line as a server does."""
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.renderers import renderer_from_config
    from vllm.tokenizers.registry import cached_get_tokenizer
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cached_get_tokenizer.cache_clear()  # Or both modes would get one and the same tokenizer.
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", name, "--tokenizer-mode", mode]))
    with mock.patch.object(current_platform, "check_and_update_config"):  # It prepares for running a model.
        return renderer_from_config(VllmConfig(model_config=arguments.create_model_config()))


def rendered_prompts(renderer):
    prompts = [{"prompt": text} for text in ("Hello", LONG_TEXT[:3000])]
    return [prompt["prompt_token_ids"] for prompt in renderer.render_cmpl(prompts)]


def rendered_chat(renderer):
    from vllm.renderers import ChatParams

    _, prompts = renderer.render_chat([CHAT], ChatParams(chat_template_kwargs={"tokenize": False}))
    return prompts[0]["prompt_token_ids"]


def streamed(renderer):
    """The detokenizer's class, and the text that it gives for each id, up to a stop string."""
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.detokenizer import IncrementalDetokenizer

    ids = renderer.tokenizer.encode(LONG_TEXT[:3000] + " STOP here")
    unused = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
    request = EngineCoreRequest(
        request_id="check",
        prompt_token_ids=ids[:20],
        sampling_params=SamplingParams(stop=["STOP"]),
        arrival_time=0.0,
        **dict.fromkeys(unused),
    )
    detokenizer, pieces = IncrementalDetokenizer.from_new_request(renderer.tokenizer, request), []
    for index in ids[20:]:
        stop = detokenizer.update([index], stop_terminated=False)
        pieces.append(detokenizer.get_next_output_text(finished=bool(stop), delta=True))
        if stop:
            return type(detokenizer).__name__, pieces
    return None


def after_pickling(renderer):
    tokenizer = pickle.loads(pickle.dumps(renderer.tokenizer))
    return type(tokenizer).__name__, tokenizer.max_token_id, tokenizer.encode(LONG_TEXT[:3000])


CHECKS = {
    "prompts": rendered_prompts,
    "a chat": rendered_chat,
    "the detokenizer": streamed,
    "a pickled tokenizer": after_pickling,
}


def main() -> None:
    name = model_argument(__doc__)
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_TARGET_DEVICE": "cpu"}  # Before vLLM is imported.
    fast, plain = renderer_for(name, "gputok"), renderer_for(name, "auto")
    compare("vllm", f"the renderer, {type(plain).__name__}", type(fast), type(plain))
    # vLLM calls a pool of copies of the tokenizer, so the log is where their calls can be seen.
    log, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("gputok")
    logger.addHandler(log)
    logger.setLevel(logging.DEBUG)
    for what, check in CHECKS.items():
        log.flush()
        found = check(fast), any("ran on gputok" in record.getMessage() for record in log.buffer)
        compare("vllm", f"{what}, on gputok", found, (check(plain) or "a result", True))


if __name__ == "__main__":
    main()
