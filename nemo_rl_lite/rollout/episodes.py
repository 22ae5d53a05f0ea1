"""An episode: one sampled conversation, with its tokens as arrays and its reward."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nemo_rl_lite.batch import Group, Routes, Tokens, common_prefix_length
from nemo_rl_lite.data.chat.messages import Message
from nemo_rl_lite.data.records import Prompt
from nemo_rl_lite.generation.engine import Completion

# Keys of `Group.values`.
SAMPLER_LOGPROBS = "sampler_logprobs"
WEIGHT_VERSIONS = "weight_versions"

Stream = tuple[int, ...]  # names a stream of random numbers, within the run's seed


def _extended(array: np.ndarray, more: np.ndarray) -> np.ndarray:
    return np.concatenate([array, more], dtype=array.dtype) if len(array) else more


@dataclass(eq=False)
class Branch:
    """One sequence of an episode. Sampled tokens are kept as sampled, and are never tokenized again."""

    prompt: Sequence[int]
    tokens: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # all that follow the prompt
    sampled: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # those to train on here
    logprobs: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # the sampler's, for those
    versions: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # of the weights, likewise
    routes: Routes | None = None  # under router replay; it has one continuation

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def ids(self) -> Tokens:
        return np.concatenate([self.prompt, self.tokens], dtype=np.int32) if len(self.tokens) else self.prompt

    @property
    def routed(self) -> int:
        """How many of its tokens have a route."""
        return len(self.routes.prompt) + len(self.routes.continuations[0]) if self.routes else 0

    def add_routes(self, completion: Completion) -> None:
        """Takes the routes of a reply and of the context before it, which begin where this branch's end."""
        more = completion.routes
        if more is None:
            return
        if self.routes:
            self.routes = Routes(self.routes.prompt, [_extended(self.routes.continuations[0], more)])
        else:  # copies, so that the prompt's can be freed alone
            self.routes = Routes(more[: len(self.prompt)].copy(), [more[len(self.prompt) :].copy()])

    def add_context(self, ids: Tokens) -> None:
        self.tokens = _extended(self.tokens, np.asarray(ids, np.int32))
        self.sampled = _extended(self.sampled, np.zeros(len(ids), bool))

    def add_reply(self, completion: Completion) -> None:
        self.tokens = _extended(self.tokens, completion.tokens)
        self.sampled = _extended(self.sampled, np.ones(len(completion.tokens), bool))
        self.logprobs = _extended(self.logprobs, completion.logprobs)
        self.versions = _extended(self.versions, completion.versions)


@dataclass
class Reward:
    """An episode's reward."""

    total: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)  # unweighted, by name; only those that apply
    extras: dict[str, float] = field(default_factory=dict)  # further numbers that the functions gave, to log
    timeouts: int = 0  # calls of any user's function that ran out of time
    masked: bool = False  # it failed, timed out or has no part, so it is left out of the loss and the baseline

    def add(self, name: str, value: float) -> None:
        self.parts[name] = self.parts.get(name, 0.0) + value


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    stream: Stream
    messages: list[Message]  # up to and with the last reply
    branches: list[Branch] = field(default_factory=list)  # several, if an agent rewrote or forked its history
    opened_reasoning: str = ""  # the tag of a block that the last reply's prompt left open
    turns: int = 0
    truncated: bool = False
    tool_calls: int = 0
    tool_errors: int = 0
    reward: Reward = field(default_factory=Reward)

    @property
    def reply(self) -> str:
        return self.messages[-1]["content"] if self.turns else ""

    @property
    def sampled_tokens(self) -> int:
        return sum(len(branch.logprobs) for branch in self.branches)

    @property
    def weight_version(self) -> int | None:
        """That of its oldest token."""
        return min((int(branch.versions[0]) for branch in self.branches), default=None)


def share_prompt_routes(episodes: Sequence[Episode]) -> None:
    """Keeps each prompt's routes once, which is how often a pack holds the prompt."""
    first: dict[tuple[int, ...], np.ndarray] = {}
    for branch in (branch for episode in episodes for branch in episode.branches):
        if branch.routes:
            shared = first.setdefault(tuple(branch.prompt), branch.routes.prompt)
            branch.routes = Routes(shared, branch.routes.continuations)


def _routes(branches: list[Branch], shared: int) -> Routes | None:
    """Returns the branches' routes, for a group whose prompt is their first `shared` tokens."""
    each = [branch.routes for branch in branches if branch.routes]
    if not each:
        return None
    return Routes(each[0].prompt[:shared], [_extended(own.prompt[shared:], own.continuations[0]) for own in each])


def _group(branches: list[Branch], constants: Mapping[str, list[float]], is_tree: bool) -> Group:
    prompts = list({id(branch.prompt): branch.prompt for branch in branches}.values())
    shared = common_prefix_length(prompts)
    continuations = []
    masks = []
    for branch in branches:
        rest = np.asarray(branch.prompt[shared:], np.int32)
        continuations.append(_extended(rest, branch.tokens))
        masks.append(_extended(np.zeros(len(rest), bool), branch.sampled))
    values = {
        SAMPLER_LOGPROBS: [branch.logprobs for branch in branches],
        WEIGHT_VERSIONS: [branch.versions for branch in branches],
    }
    for name, numbers in constants.items():
        pairs = zip(numbers, branches, strict=True)
        values[name] = [np.broadcast_to(np.float32(number), len(branch.logprobs)) for number, branch in pairs]
    prompt = prompts[0][:shared]
    routes = _routes(branches, shared)
    return Group(prompt, continuations, masks, separable=True, values=values, branches=is_tree, routes=routes)


def as_groups(episodes: Sequence[Episode], **constants: Sequence[float]) -> list[Group]:
    """Makes a group of one example's episodes, in which each sampled token is scored once.

    Each of `constants` has a value for each episode. An agent's prompts that share no token make several groups.
    """
    by_first_token = defaultdict(list)
    for index, episode in enumerate(episodes):
        for branch in episode.branches:
            by_first_token[branch.prompt[0]].append((index, branch))
    is_tree = any(
        len(episode.branches) != 1 or episode.branches[0].prompt is not episode.prompt.ids for episode in episodes
    )
    groups = []
    for members in by_first_token.values():
        numbers = {name: [values[index] for index, _ in members] for name, values in constants.items()}
        groups.append(_group([branch for _, branch in members], numbers, is_tree))
    return groups
