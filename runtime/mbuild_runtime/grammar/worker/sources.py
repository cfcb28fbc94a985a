"""Writes the llguidance grammar for a request's structured output and tool calls."""

import json
from collections.abc import Collection

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from mbuild_runtime.errors import InputError
from mbuild_runtime.grammar.request import Answer, Calls, GrammarRequest
from mbuild_runtime.grammar.worker.json_schema.writer import SchemaWriter
from mbuild_runtime.grammar.worker.lark import Lark, literal
from mbuild_runtime.tokenizer.call_tags import CLOSING, OPENING, CallTags

_SPACE = r"/[ \n]{1,2}/?"
"""The space around the JSON of tagged calls. `call_tags.CALL_STARTS` must list the same."""
_CALL_ID = "/[a-zA-Z0-9]{9}/"


class GrammarSource:
    """One request's grammar, as the text that llguidance compiles."""

    def __init__(self, request: GrammarRequest, written_keys: Collection[str] = ()) -> None:
        self._lark, self._written_keys = Lark(), written_keys
        self.own_grammar: str | None = None
        self.warnings: list[str] = []
        self.wide_keys: set[str] = set()
        """See `SchemaWriter.wide_keys`."""
        options = [self._calls(request.calls)] if request.calls else []
        options += [self._answer(request.answer)] if request.answer else []
        self._lark.define("start", options)
        grammars = [{"lark_grammar": str(self._lark)}]
        if self.own_grammar is not None:
            # The request's own Lark is a grammar apart, so its names cannot clash with these.
            own = {"name": "answer", "lark_grammar": self.own_grammar}
            grammars = [*grammars, own] if request.calls else [own]
        self.text = json.dumps({"grammars": grammars})

    def _answer(self, answer: Answer) -> str:
        source = answer.source[0]
        if answer.field == "json_schema":
            return self._schema(answer.field, source, strict=True)
        if answer.field == "choice":
            return self._lark.terminal(" | ".join(map(literal, answer.source)))
        if answer.field == "regex":
            [grammar] = json.loads(LLMatcher.grammar_from_regex(source))["grammars"]
            self.own_grammar = grammar["lark_grammar"]
        else:
            self.own_grammar = _as_lark(source)
        return "@answer"

    def _calls(self, calls: Calls) -> str:
        """The rule starts at [TOOL_CALLS], or at <tool_call>."""
        arguments = {
            function.name: self._schema(function.label, function.schema, strict=function.strict)
            for function in calls.functions
        }
        if calls.tags:
            return self._tagged_calls(calls.tags, arguments, calls.parallel)
        tokens = calls.call_format
        assert tokens is not None
        if tokens.arguments is None:  # [TOOL_CALLS][{"name": "f", "arguments": {…}, "id": "ID"}, …]
            call_id = self._lark.terminal(rf'", \"id\": \"" {_CALL_ID} "\""')
            call = self._lark.rule(f'({_json_calls(arguments)}) {call_id}? "}}"')
            more = f'(", " {call})*' if calls.parallel else ""
            # A SentencePiece model writes a space before the list.
            return rf'<[{tokens.calls}]> / ?\[/ {call} {more} "]"'
        # Each call is [TOOL_CALLS]f[CALL_ID]ID[ARGS]{…}. Only v11 may have the id.
        call_id = "" if tokens.call_id is None else f"(<[{tokens.call_id}]> {_CALL_ID})?"
        opening = self._lark.rule(f"{call_id} <[{tokens.arguments}]>")
        options = " | ".join(f"{literal(n)} {opening} {rule}" for n, rule in arguments.items())
        return self._lark.rule(f"<[{tokens.calls}]> ({options})") + ("+" if calls.parallel else "")

    def _tagged_calls(self, tags: CallTags, arguments: dict[str, str], parallel: bool) -> str:
        """Each pair of tags holds one call, as in Hermes, or a list of calls, as in SmolLM2."""
        call = self._lark.rule(f'({_json_calls(arguments)}) "}}"')
        more = f'("," {_SPACE} {call})*' if parallel else ""
        content = f'{call} | "[" {_SPACE} {call} {more} {_SPACE} "]"'
        opening, closing = _tag(OPENING, tags.opening_control), _tag(CLOSING, tags.closing_control)
        block = self._lark.rule(f"{opening} {_SPACE} ({content}) {_SPACE} {closing}")
        if not tags.declared:  # a model that may write only tags tends to repeat them for ever
            return block
        # Some models end their turn with a newline after the last tag.
        return f"{block} ({_SPACE} {block})* {_SPACE}" if parallel else f"{block} {_SPACE}"

    def _schema(self, label: str, text: str, *, strict: bool) -> str:
        try:
            writer = SchemaWriter(self._lark, json.loads(text), self._written_keys)
            rule = writer.write()
        except InputError as error:
            raise InputError(f"{label} cannot be enforced: {error}") from None
        self.wide_keys |= writer.wide_keys
        if keywords := ", ".join(map(repr, writer.unenforced)):
            if strict:
                raise InputError(f"{label} uses {keywords} in a way that cannot be enforced")
            self.warnings.append(
                f"{label} is enforced except for {keywords}, which cannot be enforced"
            )
        return rule


def _json_calls(arguments: dict[str, str]) -> str:
    """Returns the alternatives for a call that is a JSON object, up to the end of its arguments."""
    headers = {name: literal(f'{{"name": "{name}", "arguments": ') for name in arguments}
    return " | ".join(f"{headers[name]} {rule}" for name, rule in arguments.items())


def _tag(text: str, control: int | None) -> str:
    return literal(text) if control is None else f"({literal(text)} | <[{control}]>)"


def _as_lark(grammar: str) -> str:
    if "::=" not in grammar:
        return grammar
    try:
        return str(any_to_lark(grammar))
    except Exception as error:  # the converter raises the base class
        raise InputError(f"grammar is not valid GBNF: {error!s:.300}") from None
