"""Turns the body of a generation request into jobs."""

from dataclasses import replace

from hloserve.common.errors import HloserveError, too_long
from hloserve.runtime.requests.sampling_params import SamplingParams
from hloserve.serving.job_builder import JobBuilder
from hloserve.serving.limits import MAX_LOGPROB_ENTRIES
from hloserve.serving.prompt.preparation import Preparation
from hloserve.serving.reply.reader import Job
from hloserve.serving.reply.results import Choice
from hloserve.serving.server.bodies import Object
from hloserve.serving.server.defaults import NO_DEFAULTS, Defaults
from hloserve.serving.server.generation.schemas import GenerationRequest

_LEASES = "hloserve_leases"  # one for each prompt


def build_jobs(
    builder: JobBuilder,
    body: GenerationRequest,
    params: SamplingParams,
    preparation: Preparation,
    lora: str | None = None,
    defaults: Defaults = NO_DEFAULTS,
) -> list[Job]:
    params = params.with_defaults(defaults.sampling)
    max_tokens = params.max_tokens
    if is_prefill_leg(body):
        # The router drops this token, but would put its logprobs before the decode worker's.
        params = SamplingParams(max_tokens=1, temperature=0)
    elif max_tokens is None and body.max_tokens_if_unset and not builder.default_max_tokens:
        params = params.with_numbers(
            {"max_tokens": max(body.max_tokens_if_unset, params.min_tokens)}
        )
    leases = body.kv_transfer_params.get(_LEASES)
    prompts, jobs, num_logprobs = body.prompts(), [], 0
    for index, prompt in enumerate(prompts):
        job = builder.build(
            defaults.for_prompt(prompt),
            params,
            body.cache_salt,
            body.add_special_tokens,
            priority=body.priority,
            lora=lora,
            preparation=preparation,
        )
        length = len(job.request.prompt_token_ids)
        if body.lowers_max_tokens:
            job = _within(job, builder.room(length))
        elif max_tokens and length < builder.max_model_len < length + max_tokens:
            excess = f"prompt has {length:,} tokens and max_tokens is {max_tokens:,}"
            raise too_long(excess, builder.max_model_len, "lower max_tokens, or leave it out")
        if params.prompt_logprobs is not None:
            num_logprobs += length * params.n * (params.prompt_logprobs + 1)
        if num_logprobs > MAX_LOGPROB_ENTRIES:
            raise HloserveError(
                f"the reply would hold over {MAX_LOGPROB_ENTRIES:,} prompt logprobs; send fewer "
                "prompts, or lower n, logprobs or prompt_logprobs"
            )
        lease = leases[index] if isinstance(leases, list) and index < len(leases) else leases
        bounded = _bounded(job.request.params, len(prompts), builder.room(length), max_tokens)
        request = replace(
            job.request, params=bounded, export_kv=is_prefill_leg(body), kv_lease=lease
        )
        jobs.append(replace(job, request=request))
    return jobs


def _within(job: Job, room: int) -> Job:
    """Agents ask for tens of thousands of tokens, whatever the context."""
    params = job.request.params
    if params.max_tokens is None or not max(params.min_tokens, 1) <= room < params.max_tokens:
        return job
    request = replace(job.request, params=params.with_numbers({"max_tokens": room}))
    return replace(job, request=request)


def _bounded(
    params: SamplingParams, num_prompts: int, room: int, asked_tokens: int | None
) -> SamplingParams:
    """Bounds the choices' logprobs. Streams too, since what a slow reader leaves unread is kept."""
    if params.logprobs is None:
        return params
    most = MAX_LOGPROB_ENTRIES // (num_prompts * params.n * (params.logprobs + 1))
    if (room if params.max_tokens is None else min(params.max_tokens, room)) <= most:
        return params
    if asked_tokens is None and most >= max(params.min_tokens, 1):
        return params.with_numbers({"max_tokens": most})
    raise HloserveError(
        f"the reply could hold over {MAX_LOGPROB_ENTRIES:,} logprobs, which allows {most:,} tokens "
        "a choice; lower max_tokens, n, logprobs or top_logprobs, or send fewer prompts"
    )


def is_prefill_leg(body: GenerationRequest) -> bool:
    return body.kv_transfer_params.get("do_remote_decode") is True


def transfer_params(choices: list[Choice]) -> Object:
    """What a prefill worker's reply hands, through the router, to a decode worker."""
    leases = [choice.kv_lease for choice in sorted(choices, key=lambda c: c.prompt_index)]
    return {"do_remote_prefill": True, "do_remote_decode": False, _LEASES: leases}
