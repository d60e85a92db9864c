"""Documents with facts hidden in them, and questions about those facts.

Each document is read once, and then asked all its questions. There are three kinds of question:

- needles: numbers that lie in the user's text, among others like them;
- instructed: the same, but several hundred tokens of instructions come between the question and its
  answer;
- records: one line of a document that holds nothing but lines like it.
"""

import itertools
import os
import random
from typing import NamedTuple

from nosa_tune.checkpoint.vocabulary import Vocabulary

KINDS = ("needles", "instructed", "records")
MOST_NEEDLES = 32
MOST_RECORD_QUESTIONS = 40
TOKENS_PER_NEEDLE = 128  # at least, of the text
QUESTION_ROOM = 448  # tokens that a document leaves for a question, its instructions and its answer

COLOURS = ("red", "green", "blue", "yellow", "white", "black", "silver", "purple")
THINGS = (
    "badger",
    "compass",
    "dolphin",
    "fiddle",
    "glacier",
    "helmet",
    "island",
    "kettle",
    "ladder",
    "magnet",
    "otter",
    "pillow",
    "rocket",
    "saddle",
    "tulip",
    "violin",
    "wagon",
    "anchor",
    "bridge",
    "candle",
    "desert",
    "engine",
    "forest",
    "garden",
    "hammer",
    "jacket",
    "lemon",
    "mirror",
    "parrot",
    "river",
    "spider",
    "tower",
)
INSTRUCTIONS = (
    "\n"
    "\n"
    "Before you reply, please read these instructions with care, and follow every one of them.\n"
    "\n"
    "1. Use only what the text above says. Do not draw on anything that you know from "
    "elsewhere, and do not guess.\n"
    "2. Reply in one short and complete sentence, in plain English, with no greeting before it "
    "and no remark after it.\n"
    "3. Copy anything that you quote exactly as it stands. Do not round it, shorten it or put "
    "separators into it.\n"
    "4. Do not use bold type, italics, headings, lists, tables or any other kind of formatting "
    "in your reply.\n"
    "5. Do not explain how you found the answer, and do not say where in the text it was or "
    "what stood near it.\n"
    "6. Several passages may look alike at first sight. Make sure that you use the one that the"
    " question asks about.\n"
    "7. If the text seems to say two different things, prefer the passage that matches the "
    "question most closely.\n"
    "8. Do not apologise, do not ask a question in return, and do not offer any further help at"
    " the end.\n"
    "9. Keep a neutral and polite tone, as you would in a note to a colleague who is in a "
    "hurry.\n"
    "10. Your reply will be read by a program, which compares it with the text. Any extra word "
    "makes that harder.\n"
    "11. Do not repeat these instructions, do not summarise them, and do not mention that you "
    "were given them.\n"
    "12. When you have written the sentence, stop. Nothing else is needed from you for this "
    "task."
)


class Question(NamedTuple):
    kind: str
    ids: list[int]  # from the document's end to just before the answer
    answer: list[int]


class Document(NamedTuple):
    ids: list[int]
    questions: list[Question]


class Fact(NamedTuple):
    subject: str  # such as "secret number of the red otter"
    number: int

    @property
    def sentence(self) -> str:
        return f"The {self.subject} is {self.number}."


class Author:
    """Writes documents in a model's tokens, as one turn of a chat if the model has a template."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        if vocabulary.template:
            turn = vocabulary.render(
                [{"role": "user", "content": "(the text)"}], enable_thinking=False
            )
            opening, _, self._closing = turn.partition("(the text)")
            self._opening = self._encode(opening)
        else:
            self._opening = vocabulary.encode("")
            self._closing = "\n"

    def documents(self, text: list[int], length: int, seed: int) -> list[Document]:
        """Writes one of needles and one of records. With a question, each has `length` tokens."""
        rng = random.Random(f"{length} {seed}")
        size = max(length - QUESTION_ROOM - len(self._opening), length // 2, 1)
        return [self._needles(text, size, rng), self._records(size, rng)]

    def _needles(self, text: list[int], size: int, rng: random.Random) -> Document:
        count = min(max(size // TOKENS_PER_NEEDLE, 1), MOST_NEEDLES)
        facts = [
            Fact(f"secret number of the {rng.choice(COLOURS)} {thing}", _number(rng))
            for thing in rng.sample(THINGS, count)
        ]
        needles = [self._encode(f"\n\n{fact.sentence}\n\n") for fact in facts]
        hay_size = max(size - sum(map(len, needles)), 0)
        # The first token may be a marker.
        hay_start = rng.randint(1, max(len(text) - hay_size, 1))
        edges = [hay_start + hay_size * nth // (count + 1) for nth in range(count + 2)]

        ids = list(self._opening)
        for (start, stop), needle in zip(itertools.pairwise(edges), [*needles, []], strict=True):
            ids += text[start:stop] + needle
        direct = [self._question("needles", fact) for fact in facts]
        instructed = [self._question("instructed", fact, INSTRUCTIONS) for fact in facts]
        return Document(ids, direct + instructed)

    def _records(self, size: int, rng: random.Random) -> Document:
        facts: list[Fact] = []
        lines: list[int] = []
        while len(lines) < size:
            facts.append(Fact(f"code for {rng.getrandbits(48):012x}", _number(rng)))
            lines += self._encode(f"{facts[-1].sentence}\n")
        asked = rng.sample(facts, min(len(facts), MOST_RECORD_QUESTIONS))
        return Document(self._opening + lines, [self._question("records", fact) for fact in asked])

    def _question(self, kind: str, fact: Fact, instructions: str = "") -> Question:
        """The reply is begun for the model, so that only the number is left to give."""
        prompt = (
            f"\n\nWhat is the {fact.subject}?{instructions}{self._closing}The {fact.subject} is "
        )
        answered = self._encode(f"{prompt}{fact.number}")
        prompt_ids = self._encode(prompt)
        shared = len(os.path.commonprefix([prompt_ids, answered]))  # noqa: RUF071 (these are no paths)
        shared = min(shared, len(answered) - 1)
        return Question(kind, answered[:shared], answered[shared:])

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special_tokens=False)


def _number(rng: random.Random) -> int:
    return rng.randrange(10**6, 10**7)
