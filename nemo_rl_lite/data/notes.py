"""What the data reader tells the user of a row. Each note completes a phrase such as "12 rows ..."."""

SKIPPED = "skipped as bad"
SPECIAL_AS_TEXT = "with a special token's text, which stays text"
GIVEN_EOS = "given an EOS, since the chat template ends no reply with a special token"
UNREAD_KWARGS = "with a key in chat_template_kwargs that the chat template does not read"
MEDIA_LEFT_OUT = "with images, audio or video, which are left out"

TOKENS_KEPT = "with the text of reasoning, tool or added tokens, which becomes those tokens"
BLOCK_CLOSED = "with no reasoning, so the reasoning block that the prompt opens is closed empty"
REASONING_PLACED = "with reasoning that is put where the chat template's model writes it"
THINKING_ON = "rendered with the chat template's thinking switched on, since a reply has reasoning"
ENDED_AS_FOLLOWED = "with a reply that is ended by the token which follows it in a conversation"
HEADER_CUT = "with a reply after which the chat template opens another turn, which is not scored"
SYSTEM_JOINED = "with several system turns, which are joined since the chat template takes one"
CALLS_ADAPTED = "with tool calls or results that are put in the form which the chat template takes"
TOOLS_WRAPPED = "with bare tool schemas, which are put in the standard form"
OWN_KWARGS = "rendered with their own chat_template_kwargs"
TURN_MASKED = "with a turn that is marked not to be trained on, and is only context"
PROMPT_IS_CONTEXT = "with assistant turns in the prompt, which are only context"
ALL_MASKED = "left out, as every reply is marked not to be trained on"
LABELLED_FALSE = "left out, as their label is false; data.columns.label=null keeps them"

# A run whose record has no `tokens_version` tokenized rows with these notes differently.
CHANGED_SINCE_VERSION_0 = (
    SKIPPED,
    TOKENS_KEPT,
    BLOCK_CLOSED,
    REASONING_PLACED,
    THINKING_ON,
    ENDED_AS_FOLLOWED,
    HEADER_CUT,
    SYSTEM_JOINED,
    CALLS_ADAPTED,
    TOOLS_WRAPPED,
    OWN_KWARGS,
    TURN_MASKED,
    PROMPT_IS_CONTEXT,
    ALL_MASKED,
    LABELLED_FALSE,
)
TOKENS_VERSION = 1
