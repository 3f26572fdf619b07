"""The API, through the official client."""

import copy
import functools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from poebridge_fast import fast_generate, load_draft_model, toy
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

from ..chat.test_structured import FORMAT, SCHEMA, TOOL, jsonschema
from .process import CHAT, openai

SAMPLED = {"seed": 7, "temperature": 1.3, "top_p": 0.9, "max_tokens": 40}
OURS = ("top_k", "min_p", "repetition_penalty", "mixture_weight", "ignore_eos", "min_tokens")


@functools.cache
def pair():
    return *load_with_tokenizer(toy.TARGET, "cpu"), load_draft_model(toy.BLOCK_DRAFT, "cpu")


def generated(ids, max_tokens=toy.MAX_NEW_TOKENS, n=1, **settings):
    model, tokenizer, draft = pair()
    ids = torch.tensor([ids])
    more = {"max_new_tokens": max_tokens, "num_return_sequences": n, "attention_mask": torch.ones_like(ids)}
    out = fast_generate(model, ids, draft_model=draft, **more, **settings)
    return tokenizer.batch_decode(out[:, ids.shape[1] :], skip_special_tokens=True)


def chat_ids():
    return pair()[1].apply_chat_template(CHAT["messages"], add_generation_prompt=True).input_ids


def create(server, **fields):
    extra = {name: fields.pop(name) for name in OURS if name in fields}
    return server.api.chat.completions.create(**CHAT | fields, extra_body=extra)


def whole(server, **fields):
    reply = create(server, **fields)
    return [summary(each) for each in reply.choices], reply.usage.completion_tokens


def streamed(server, **fields):
    """Summed by the client's own helper."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state, chunks = ChatCompletionStreamState(), []
    for chunk in create(server, stream=True, stream_options={"include_usage": True}, **fields):
        state.handle_chunk(chunk)
        chunks.append(chunk)
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices == []
    return [summary(x) for x in state.current_completion_snapshot.choices], chunks[-1].usage.completion_tokens


def summary(choice):
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    assert all(call.id for call in choice.message.tool_calls or ())
    logprobs = choice.logprobs and [each.model_dump() for each in choice.logprobs.content]
    return choice.message.content or "", choice.finish_reason, calls, logprobs


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 1},
        SAMPLED | {"n": 3},
        SAMPLED | {"top_k": 3, "min_p": 0.01, "repetition_penalty": 1.4},
        SAMPLED | {"mixture_weight": 0.6},
        {"temperature": 0, "mixture_weight": 0.9},
    ],
    ids=str,
)
def test_a_stream_equals_the_whole_answer_and_that_of_fast_generate(server, fields):
    choices, tokens = whole(server, **fields)
    assert streamed(server, **fields) == (choices, tokens)
    assert [text for text, *_ in choices] == generated(chat_ids(), **fields)


MIXED = [
    SAMPLED,
    SAMPLED | {"seed": -5, "n": 2},
    {"temperature": 0, "stop": ["= 2", "zzz"], "logprobs": True},
    SAMPLED | {"mixture_weight": 0.4},
    SAMPLED | {"response_format": FORMAT, "logprobs": True, "top_logprobs": 2},
    SAMPLED | {"response_format": FORMAT, "mixture_weight": 0.8},
    SAMPLED | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 300},
    SAMPLED | {"presence_penalty": 2, "frequency_penalty": -0.5, "logit_bias": {"20": 9}},
]


def test_a_seeded_request_among_others_equals_itself_alone(server):
    alone = [whole(server, **fields) for fields in MIXED]
    with ThreadPoolExecutor(len(MIXED)) as pool:
        assert list(pool.map(lambda fields: streamed(server, **fields), MIXED)) == alone
    assert len({str(each) for each in alone}) == len(alone)


def test_without_a_seed_answers_differ(server):
    assert len({whole(server, temperature=5, top_p=1, max_tokens=12)[0][0][0] for _ in range(3)}) == 3


def test_stops_and_budgets_cut_inside_a_round(server):
    ((text, reason, *_),), tokens = whole(server, temperature=0)
    assert reason == "stop" and "\\boxed{8}" in text
    for stop in (text[3:5], text[20:29], "boxed"):
        ((cut, reason, *_),), _ = streamed(server, temperature=0, stop=stop)
        assert (cut, reason) == (text[: text.index(stop)], "stop")
    ((cut, reason, *_),), count = streamed(server, temperature=0, max_completion_tokens=7)
    assert (text.startswith(cut), reason, count) == (True, "length", 7)
    assert whole(server, temperature=0, max_tokens=10**9, min_tokens=1)[1] == tokens
    assert whole(server, temperature=0, max_tokens=tokens + 9, ignore_eos=True)[1] == tokens + 9


def test_other_servers_stops_and_budgets_are_honoured(server):
    def ask(**fields):
        reply = json.loads(server.ask(CHAT | {"temperature": 0} | fields).text)
        return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]

    text, _ = ask()
    assert ask(num_predict=7) == ask(options={"num_predict": 7}) == ask(max_tokens=7) != (text, "stop")
    before = (text[: text.index("8")], "stop")
    assert ask(stop_sequences=["8"]) == ask(stop_token_ids=pair()[1].encode("8")) == before


def test_logprobs_are_the_targets(server):
    (choice,) = create(server, **SAMPLED, logprobs=True, top_logprobs=3).choices
    entries, (model, tokenizer, _) = choice.logprobs.content, pair()
    assert b"".join(bytes(each.bytes) for each in entries).decode() == choice.message.content
    ids = [tokenizer.encode(each.token)[0] for each in entries]
    with torch.no_grad():
        rows = model.float()(torch.tensor([chat_ids() + ids])).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
    pair.cache_clear()
    for row, token, entry in zip(rows, ids, entries, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=0.1)  # its cache is in bfloat16
        assert entry.top_logprobs[0].token == tokenizer.decode(row.argmax()) and len(entry.top_logprobs) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for this route
def test_completions_take_texts_and_ids(server):
    """The client's types have no room for the nulls that OpenAI too sends on this route."""
    tokenizer, api = pair()[1], functools.partial(server.lenient.completions.create, model="alias", **SAMPLED)
    texts = [tokenizer.decode(chat_ids()), "Mia has"]
    ids = [tokenizer.encode(text) for text in texts]
    wanted = [text for each in ids for text in generated(each, **SAMPLED, n=2)]
    for prompt in (texts, ids):
        reply = api(prompt=prompt, n=2)
        assert [each.text for each in reply.choices] == wanted
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    chunks = list(api(prompt=texts[0], stream=True, echo=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0] + wanted[0]
    logprobs = api(prompt=ids[0], logprobs=2).choices[0].logprobs
    assert "".join(logprobs.tokens) == wanted[0] and len(logprobs.top_logprobs[0]) >= 2
    assert logprobs.text_offset[1] == len(logprobs.tokens[0])
    assert server.api.completions.create(model="toy", prompt=texts[0]).usage.completion_tokens == 16


def test_an_echo_has_the_prompts_logprobs_and_lm_eval_scores_by_them(server):
    LocalCompletionsAPI = pytest.importorskip("lm_eval.models.openai_completions").LocalCompletionsAPI

    model, tokenizer, _ = pair()
    ids, start = chat_ids() + tokenizer.encode("Mia has é"), len(chat_ids())
    body = LocalCompletionsAPI._create_payload(SimpleNamespace(model="toy"), [ids, ids[:5]])
    reply = json.loads(server.ask(body, "/v1/completions").text)
    with torch.no_grad():
        rows = copy.deepcopy(model).float()(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    wanted = rows[range(len(rows)), ids[1:]]
    (total, is_greedy), _ = LocalCompletionsAPI.parse_logprobs(reply, ctxlens=[start, 1])
    assert total == pytest.approx(float(wanted[start - 1 :].sum()), rel=0.02) and not is_greedy
    text, found = (reply["choices"][0][name] for name in ("text", "logprobs"))
    assert text.startswith(tokenizer.decode(ids)) and len(found["tokens"]) == len(ids) + 1
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    assert all(
        text.startswith(x, i)
        for x, i in zip(found["tokens"], found["text_offset"], strict=True)
        if "\\x" not in x
    )

    alone = {"prompt": "Mia has", "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = json.loads(server.ask(alone, "/v1/completions").text)
    (choice,) = reply["choices"]
    assert (
        "".join(choice["logprobs"]["tokens"]) == choice["text"] == "Mia has"
        and not reply["usage"]["completion_tokens"]
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"^\d{3}/[a-c]+\.$"}, r"[0-9]{3}/[a-c]+\."),
        ({"structured_outputs": {"choice": ["yes", "yes.", 'a "/" é']}}, r'yes\.?|a "/" é'),
        ({"response_format": {"type": "regex", "regex": r"\$(x|y)\$"}}, r"\$[xy]\$"),
    ],
    ids=["regex", "choice", "dollars"],
)
def test_a_regex_or_a_choice_holds(server, fields, pattern):
    body = {"n": 4, "seed": 0, "temperature": 9, "top_p": 1, "max_tokens": 200} | fields
    chats = json.loads(server.ask(CHAT | body).text)["choices"]
    texts = json.loads(server.ask({"prompt": "a"} | body, "/v1/completions").text)["choices"]
    found = [x["message"]["content"] for x in chats] + [x["text"] for x in texts]
    assert all(re.fullmatch(pattern, each) for each in found) and len(set(found)) > 1


@pytest.mark.parametrize("seed", range(3))
def test_a_schema_holds_and_still_makes_several_tokens_a_round(server, seed):
    def counts():
        return server.metric("tokens_per_round_sum"), server.metric("tokens_per_round_count")

    before = counts()
    ((text, reason, *_),), tokens = whole(
        server, response_format=FORMAT, seed=seed, temperature=2, max_tokens=200
    )
    jsonschema.validate(json.loads(text), SCHEMA)
    made, rounds = (now - then for now, then in zip(counts(), before, strict=True))
    assert reason == "stop" and made == tokens > rounds


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_stop_that_cuts_a_schema_short_reports_length(server, ask):
    fields = {"seed": 0, "max_tokens": 200}
    for shaped in ({"response_format": FORMAT}, {"tools": [TOOL], "tool_choice": "required"}):
        assert ask(server, **fields, **shaped, stop=",")[0][0][1] == "length"
        assert ask(server, **fields, **shaped, stop="no such text")[0][0][1] != "length"


def test_a_call_goes_out_and_its_result_comes_back(server):
    fields = {"tools": [TOOL], "max_tokens": 200, "seed": 0}
    named = fields | {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    (choice,) = create(server, **named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "f")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert streamed(server, **named)[0] == [summary(choice)]
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "8"}]}
    assert (
        create(server, **fields, messages=[*CHAT["messages"], choice.message, result])
        .choices[0]
        .finish_reason
    )


def test_each_chats_next_turn_reuses_its_prefix(server):
    chats = [
        [{"role": "system", "content": "Count."}, {"role": "user", "content": x}] for x in ("Mia", "Tom")
    ]
    firsts = [create(server, messages=each, max_tokens=5) for each in chats]
    for messages, first in zip(chats, firsts, strict=True):
        later = [*messages, first.choices[0].message, {"role": "user", "content": "And now?"}]
        usage = create(server, messages=later, max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_prefix_is_reused_only_under_its_own_salt(server):
    def reused(**salt):
        body = {"prompt": list(range(100, 300)), "max_tokens": 1} | salt
        usage = json.loads(server.ask(body, "/v1/completions").text)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert reused(cache_salt="a") == 0 and reused(cache_salt="a") >= 192
    assert reused(cache_salt="b") == 0 and reused() == 0


def test_cached_tokens_tells_only_of_whole_blocks_and_nothing_across_salts(server):
    def cached(prompt, salt):
        body = {"prompt": prompt, "max_tokens": 1, "cache_salt": salt}
        usage = json.loads(server.ask(body, "/v1/completions").text)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    secret = list(range(20, 100))
    assert cached(secret, "a") == 0
    assert [cached([*secret[:right], 5, 6], "a") for right in (63, 70, 71)] == [0, 64, 64]
    assert cached(secret, "b") == 0


def test_what_clients_send_is_tolerated(server):
    (wanted,) = create(server, temperature=0).choices
    parts = [{"type": "text", "text": toy.EXAMPLE, "cache_control": {}}]
    idle = {"user": "u", "store": False, "metadata": {}, "new_field": [1], "tools": [], "tool_choice": "auto"}
    idle |= {"stop": None, "logprobs": False, "presence_penalty": 0, "n": 1, "best_of": 1, "top_k": -1}
    response = server.ask(
        {"messages": [{"role": "user", "content": parts, "id": 5}], "temperature": 0} | idle
    )
    assert json.loads(response.text)["choices"][0]["message"]["content"] == wanted.message.content


def test_a_last_assistant_message_is_continued_only_if_asked(server):
    ((text, *_),), _ = whole(server, temperature=0)
    head = text[: text.index(".") + 1]
    body = CHAT | {"temperature": 0, "messages": [*CHAT["messages"], {"role": "assistant", "content": head}]}
    on, anew = (json.loads(server.ask(body | {"continue_final_message": x}).text) for x in (True, False))
    assert head + on["choices"][0]["message"]["content"] == text
    assert anew["usage"]["prompt_tokens"] > on["usage"]["prompt_tokens"]


def test_models_and_health(server):
    assert (
        [each.id for each in server.api.models.list()] == ["alias"] == [server.api.models.retrieve("toy").id]
    )
    with pytest.raises(openai.NotFoundError, match="alias"):
        server.api.models.retrieve("org/other")
    assert server.ask(path="/health").status == 200
