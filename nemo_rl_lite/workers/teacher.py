"""Joins a teacher that the workers hold to a student's head. Only hidden states pass from one to the other."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_rl_lite.batch import Pack
from nemo_rl_lite.model.export import full_weight
from nemo_rl_lite.model.heads import DivergenceHead
from nemo_rl_lite.model.logprob_model import LogprobModel
from nemo_rl_lite.ops.divergence import Teacher


def _rows(tensor: Tensor, rows: range) -> Tensor:
    """Copies these rows, with zeros for those past the tensor's end."""
    own = tensor[rows.start : rows.stop]
    return F.pad(own, (0, 0) * (own.dim() - 1) + (0, len(rows) - len(own)))


def heads_with_teacher(
    head: DivergenceHead, student: LogprobModel, teacher: LogprobModel, hidden_states: Callable[[Pack], Tensor]
) -> Callable[[Pack], DivergenceHead]:
    """Gathers the teacher's head, and returns what runs its layers on a pack. Every rank must call both."""
    assert student.dims
    theirs = teacher.model.get_output_embeddings()
    their_tokens = len(theirs.weight)
    width = len(student.model.get_output_embeddings().weight) // student.softmax.ranks
    first = width * student.dims.tp.get_local_rank() if student.softmax.ranks > 1 else 0
    rows = range(first, first + width)
    weight = _rows(full_weight("", theirs.weight, None, teacher.compute, teacher.compute), rows)
    bias = None
    if theirs.bias is not None:
        bias = _rows(full_weight("", theirs.bias, None, torch.float32, torch.float32), rows)
    shared_tokens = len(range(their_tokens)[rows.start : rows.stop])

    def head_for(pack: Pack) -> DivergenceHead:
        # A student may, very rarely, sample one of the ids that only pad its head.
        readable = replace(pack, input_ids=pack.input_ids.clamp(max=their_tokens - 1), routes=None)
        return replace(head, teacher=Teacher(hidden_states(readable), weight, bias, teacher.transform, shared_tokens))

    return head_for
