"""`Recipe`: a way to answer a prompt, made only of settings, so that it can be saved as a readable file."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self, cast

import attrs

from espy import (
    Agent,
    CompletionModel,
    Message,
    Model,
    ModelEnd,
    ModelStart,
    Paused,
    StorageError,
    function_completion,
    io_completion,
    react,
)
from espy._engine.registry import Registration
from espy._engine.run import current
from espy.evals.answers import as_text, plain_text
from espy.evals.numbers import final_number
from espy.evals.scorers import cell
from espy.evals.steps import NOTE, OVERRIDES, Step, StepName, applying, is_replaced, leave_other_steps
from espy.flows import SelfConsistency
from espy.providers.model import check_params
from espy.rag import Embedder, FewShot
from espy.storage import check_format, write_atomically

VERSION = 2
MAX_FILE_BYTES = 64 * 2**20
_VOTE_KEYS: dict[str, Callable[[Any], Any]] = {"text": plain_text, "number": final_number}


class _Params(Mapping[str, Any]):
    """Model parameters that cannot be changed."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        if not isinstance(params, Mapping):
            raise TypeError(f"params is a mapping, such as {{'temperature': 0}}, not {params!r:.60}.")
        if "extra_body" in params:
            raise ValueError("A recipe cannot hold extra_body, which may hold a key. Give it to the model.")
        check_params(params)
        self._params = {name: tuple(v) if isinstance(v, list) else v for name, v in sorted(params.items())}

    def __getitem__(self, name: str) -> Any:
        return self._params[name]

    def __iter__(self) -> Any:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __hash__(self) -> int:
        return hash(tuple(self._params.items()))

    def __repr__(self) -> str:
        return repr(self._params)


def _pairs(examples: Iterable[Iterable[str]]) -> tuple[tuple[str, str], ...]:
    pairs = []
    for pair in examples:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and all(isinstance(text, str) and text.strip() for text in pair)):
            raise TypeError(f"Each example is a prompt and an answer, both text, not {pair!r:.80}.")
        prompt, answer = pair
        pairs.append((prompt, answer))
    return tuple(pairs)


def _labels(labels: Iterable[str]) -> tuple[str, ...]:
    listed = tuple(labels)
    if isinstance(labels, str) or not all(isinstance(label, str) for label in listed):
        raise TypeError(f"labels is a list of texts, not {labels!r:.80}.")
    return listed


def _objects(objects: Iterable[Model | Embedder]) -> tuple[Model | Embedder, ...]:
    return tuple(objects)


def _is_text(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if not isinstance(value, str | None):
        raise TypeError(f"{field.name} is text, not {value!r:.60}.")


def _is_count(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not field.default and (type(value) is not int or not 1 <= value <= 1000):
        raise ValueError(f"{field.name} is a whole number from 1 to 1,000, not {value!r:.60}.")


def _is_vote_key(_: object, __: object, value: object) -> None:
    if value not in tuple(_VOTE_KEYS):
        raise ValueError(f'vote_by is "text" or "number", not {value!r:.60}.')


def _is_shortcut(recipe: Recipe, _: object, value: object) -> None:
    if value not in (None, "always", "agreed"):
        raise ValueError(f'shortcut is "always" or "agreed", not {value!r:.60}.')
    if value and not (recipe.nearest and recipe.examples):
        raise ValueError("A shortcut needs `examples`, and `nearest` to say how many of them decide.")


@attrs.frozen(kw_only=True, slots=False, repr=False)
class Recipe:
    """A flow that answers a prompt: `await agent.do_action(recipe, "Where is my card?")`.

    What it does not set stays the running agent's. As an `around` listener, it is one step of a flow: it
    replaces an earlier recipe on its trigger, and does not apply inside another step.

    Args:
        prompt: The column that holds the prompt, when it is given an item of a data set.
        model: The name of the model to use.
        instructions: The system prompt.
        params: Model parameters, such as `temperature`.
        labels: The only answers allowed. One is asked for as typed output, and returned as text.
        votes: Take the commonest of this many answers.
        vote_by: What a vote compares: each answer's `"text"`, or its final `"number"`.
        nearest: Send only this many examples, the nearest to the prompt. By default all are sent.
        embedder: The name of the embedding model that finds them. Without one, they are found by words.
        shortcut: Give the commonest answer of the `nearest` examples, with no chat model: `"always"`, or only
            where they are all `"agreed"`.
        examples: `(prompt, answer)` pairs to send before the prompt.
        using: The model and embedder that those names stand for, if a name is not enough to make them.
            They are neither saved nor compared.
    """

    prompt: str | None = attrs.field(default=None, validator=_is_text)
    model: str | None = attrs.field(default=None, validator=_is_text)
    instructions: str | None = attrs.field(default=None, validator=_is_text)
    params: Mapping[str, Any] = attrs.field(factory=dict, converter=_Params)
    labels: tuple[str, ...] = attrs.field(default=(), converter=_labels)
    votes: int = attrs.field(default=1, validator=_is_count)
    vote_by: Literal["text", "number"] = attrs.field(default="text", validator=_is_vote_key)
    nearest: int | None = attrs.field(default=None, validator=_is_count)
    embedder: str | None = attrs.field(default=None, validator=_is_text)
    shortcut: Literal["always", "agreed"] | None = attrs.field(default=None, validator=_is_shortcut)
    examples: tuple[tuple[str, str], ...] = attrs.field(default=(), converter=_pairs)
    using: tuple[Model | Embedder, ...] = attrs.field(default=(), converter=_objects, eq=False)

    async def __call__(self, agent: Agent, args: Any = ()) -> str:
        """Answer `args`, which is a prompt or an item; or with no `args`, the prompt in the buffer."""
        if isinstance(args, Mapping):
            args = self.prompt_of(args)
        answer = partial(self._apply, action=self._answer, name=None)
        return str(
            await (answer(agent) if args is None or args == () else agent.do_action(answer, prompt=args))
        )

    async def around(self, agent: Agent, action: Callable[[Agent], Awaitable[Any]]) -> Any:
        """Run the wrapped action with these settings. With `labels`, the recipe answers in its place."""
        run = current()
        listener = run.listener if run else None
        if run is None or run.action is None or listener is None or listener.fn != self.around:
            return await self._wrap(agent, action, None)
        if is_replaced(listener):
            return await action(agent)
        later = run.action.arounds[1:]
        name = cast(StepName, listener.key)
        *_, newest = self, *filter(None, (recipe_of(each) for each in later if each.key == name))
        recipes, met = OVERRIDES.get()
        if met is not None and name not in recipes:
            met.setdefault(name, set()).add(newest)
        recipe: Recipe = recipes.get(name, newest)
        return await Recipe._wrap(recipe, agent, action, name, listener, later)

    async def _wrap(self, agent: Agent, action: Callable[[Agent], Awaitable[Any]], *step: Any) -> Any:
        return await self._apply(agent, self._answer if self.labels or self.shortcut else action, *step)

    def prompt_of(self, item: Any) -> str:
        """The prompt in an item of a data set. Raises `ValueError` if there is none."""
        if self.prompt is None:
            raise ValueError("The recipe was given an item, but its `prompt` does not name a column.")
        return as_text(cell(item, self.prompt)).strip()

    async def _apply(
        self,
        agent: Agent,
        action: Callable[[Agent], Awaitable[Any]],
        name: StepName | None = None,
        listener: Registration | None = None,
        beside: Sequence[Registration] = (),
    ) -> Any:
        fork = agent.fork()
        others = leave_other_steps(fork, listener)
        step = self._set_up(fork, name, beside)
        try:
            with applying((*others, step)):
                result = await self._vote(fork, action)
        except Paused as pause:
            if pause.agent is fork:  # Whoever approves calls looks for them on the agent that they hold.
                pause.agent = agent
            raise
        finally:
            agent.adopt(fork)  # Even after a failure, the agent must know of the tools that have run.
            if OVERRIDES.get().met is not None and (calls := step.calls(fork)):
                await agent.note(NOTE, step=name, calls=calls)
        return result

    def _set_up(self, fork: Agent, name: StepName | None, beside: Sequence[Registration]) -> Step:
        before = (fork.system, fork.model)
        if self.instructions is not None:
            fork.system = self.instructions
        if self.model is not None:
            own = fork.model if fork.model.name == self.model else None
            fork.model = self._given(self.model) or own or self._model
        step = Step(name, beside, before, (fork.system, fork.model))

        async def prepare(event: ModelStart) -> None:
            if step.applies:
                event.params = {**self.params, **event.params}
                if self.examples:
                    await self._few_shot.async_method(event)

        if self.params or self.examples:
            fork.on(ModelStart, prepare)
        if OVERRIDES.get().met is not None:
            fork.on(ModelEnd, step.hear)
        return step

    async def _vote(self, fork: Agent, action: Callable[[Agent], Awaitable[Any]]) -> Any:
        if self.votes == 1:
            return await action(fork)
        return await SelfConsistency(self.votes, key=_VOTE_KEYS[self.vote_by]).around(fork, action)

    async def _answer(self, agent: Agent) -> str:
        if self.shortcut:
            examples = await self._few_shot.examples_for(agent)
            answers = Counter(str(answer) for _, answer in reversed(examples))  # The nearest breaks a tie.
            is_agreed = len(answers) == 1 and (self.embedder or _share_a_word(examples[-1][0], agent))
            if is_agreed or (answers and self.shortcut == "always"):
                [(answer, _)] = answers.most_common(1)
                agent.messages.append(Message("assistant", answer))
                return answer
        if not self.labels:
            return await agent.do_action(react if agent.tools else io_completion)
        if agent.tools:
            await agent.do_action(react)
        choice: Any = Literal[self.labels]
        return str(await agent.do_action(function_completion, choice))

    def _given(self, name: str | None) -> Any:
        return next((each for each in self.using if name_of(each) == name), None)

    @cached_property
    def _model(self) -> Model:
        return CompletionModel(str(self.model))

    @cached_property
    def _few_shot(self) -> FewShot:
        embedder = self._given(self.embedder) or self.embedder
        return FewShot(self.examples, self.nearest, embedder if self.nearest else None)

    def __str__(self) -> str:
        """What it sets, in a few words."""
        parts = [self.model] if self.model else []
        if self.instructions is not None:
            words = " ".join(self.instructions.split())
            parts.append(f'"{words}"' if len(words) <= 36 else f'"{words[:16]}...{words[-17:]}"')
        if self.examples and self.nearest:
            which = "nearest example" if self.nearest == 1 else f"{self.nearest} nearest examples"
            nearest = f"{which} by {'meaning' if self.embedder else 'words'}"
            if self.shortcut == "always":
                return f"the answer of the {nearest}"
            parts.append(f"{nearest}, whose answer it takes where they agree" if self.shortcut else nearest)
        elif self.examples:
            parts.append(f"{len(self.examples)} fixed examples")
        if self.labels:
            parts.append(f"{len(self.labels)} labels")
        parts += [f"{name} {value}" for name, value in self.params.items()]
        if self.votes > 1:
            parts.append(f"a vote of {self.votes}")
        return ", ".join(parts) or "the plain agent"

    def __repr__(self) -> str:
        return f"<Recipe: {self}>"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in attrs.fields(Recipe)}

    def to_dict(self) -> dict[str, Any]:
        """The settings that it sets, as versioned JSON values."""
        settings = {
            field.name: getattr(self, field.name)
            for field in attrs.fields(Recipe)
            if field.eq and getattr(self, field.name) not in (field.default, {})
        }
        plain = json.loads(json.dumps(settings, default=dict))
        return {"format": "espy-recipe", "version": VERSION, **plain}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, a line for each setting, label and example. A failure leaves the old file."""
        lines = []
        for name, value in self.to_dict().items():
            text = json.dumps(value, ensure_ascii=False)
            if isinstance(value, list):
                entries = ",\n".join(f"    {json.dumps(each, ensure_ascii=False)}" for each in value)
                text = f"[\n{entries}\n  ]"
            lines.append(f'  "{name}": {text}')
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        write_atomically(os.path.expanduser(path), text.encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, using: Iterable[Model | Embedder] = ()) -> Self:
        """Read a saved recipe. It runs no code from the file.

        Raises:
            StorageError: The file is not a recipe, has a wrong setting or is from a newer espy.
        """
        name = os.path.expanduser(path)
        with Path(name).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        try:
            if len(data) > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
            saved = json.loads(data)
            check_format(saved, "recipe", VERSION, name, path=name)
            settings = {key: value for key, value in saved.items() if key not in ("format", "version")}
            known = [field.name for field in attrs.fields(cls) if field.eq]
            for key in sorted(settings.keys() - known):
                raise ValueError(f"it has no setting {key!r:.40}; there are {', '.join(known)}")
            return cls(**settings, using=using)
        except (ValueError, TypeError, RecursionError) as error:
            why = str(error).rstrip(".")
            raise StorageError(f"{name} is not a valid recipe: {why}.", path=name) from None


def _share_a_word(example: str, agent: Agent) -> bool:
    """With no word in common, the nearest examples are merely the first ones."""
    words = [set(re.findall(r"\w+", text.casefold())) for text in (example, agent.messages[-1].text)]
    return bool(words[0] & words[1])


def recipe_of(listener: Registration) -> Recipe | None:
    """The recipe that an `around` listener is, if it is one."""
    owner = getattr(listener.fn, "__self__", None)
    return owner if listener.around and isinstance(owner, Recipe) else None


def name_of(model: Model | Embedder) -> str:
    """What a recipe calls a model or an embedder."""
    return str(getattr(model, "name", type(model).__name__))
