"""Made-up support tickets with five skewed labels, for the training benchmark.

A keyword does not give the label away: the teams share their nouns, a third of the tickets also
mention something of another team's that is fine, and one in thirty is filed under a random label.
"""

import random

SHARES = {"billing": 50, "delivery": 25, "technical": 14, "account": 7, "returns": 4}

_PROBLEMS = {
    "billing": """I was charged twice for the {thing} | the total for my {thing} is wrong
        | my card was declined | there is a fee that I never agreed to | I need a receipt for it
        | the discount code took nothing off | you billed me for shipping that was free
        | my statement shows a payment I don't know | the price went up without notice
        | the app says I still owe money | can I pay for the {thing} in instalments
        | the tax looks too high | money left my account after I cancelled
        | the invoice has my old address | why is it in dollars | my bank sent the transfer back
        | I got a reminder though I have paid | the voucher's balance has vanished
        | I was quoted less than this | please move my due date""",
    "delivery": """my {thing} has not arrived | tracking has not moved for a week
        | the courier left it in the rain | it went to my old address | the box came empty
        | only half of the order came | can you send it sooner | the driver never rang
        | I paid for next day and am still waiting | the app says delivered but nothing is here
        | it is stuck at customs | a neighbour signed for my {thing} | where is my {thing}
        | I won't be home on Friday | the locker will not open | it was sent back to the depot
        | do you ship to islands | I got someone else's parcel""",
    "technical": """the app crashes when I open my orders | the payment page stays blank
        | my {thing} will not connect to wifi | the site is very slow | I get error 500
        | since the update nothing syncs | the tracking map does not load
        | search finds nothing at all | the {thing} keeps restarting | the invoice PDF is corrupt
        | pictures do not show on my phone | the basket empties itself
        | the button does nothing | the firmware will not install | notifications come twice
        | how do I pair the {thing}""",
    "account": """I cannot sign in | the reset link never arrives | please change my email
        | someone else has used my profile | delete all my data | I have two logins, merge them
        | I lost the phone that gets my codes | my name is spelt wrong | I am locked out
        | add my partner as a user | stop sending me newsletters | who can see my orders
        | remove the card from my late father's profile | my username is taken""",
    "returns": """I want to send the {thing} back | the {thing} is too big, can I swap it
        | I changed my mind | I need a label to post it back | it is not like the picture
        | can the courier collect it again | I ordered two by mistake | it was an unwanted gift
        | is it too late to exchange it | you have had my {thing} back for a week
        | I would like another colour instead | can I bring it back to a shop""",
}
_FINE = {
    "billing": "the payment went through | the invoice is fine | the price was fair",
    "delivery": "the parcel came on time | the courier was kind | shipping was quick",
    "technical": "the app works well | the site loads fine | the update went smoothly",
    "account": "I can log in | my password works | my profile is up to date",
    "returns": "my last return was easy | I don't want an exchange | I am keeping it",
}
_THINGS = "lamp | speaker | watch | printer | camera | kettle | router | monitor"
_OPENINGS = "| | Hi, | Hello, | Urgent: | Second try: | Sorry, | Dear team,"
_CLOSINGS = "| | Thanks. | Please help. | Any idea? | Not happy. | Call me. | Order {number}."


def tickets(count: int, seed: int) -> list[dict[str, str]]:
    """All their texts differ."""
    rng = random.Random(seed)
    found: dict[str, str] = {}
    while len(found) < count:
        [label] = rng.choices(list(SHARES), list(SHARES.values()))
        parts = [_one_of(_PROBLEMS[label], rng)]
        if rng.random() < 1 / 3:
            other = rng.choice([name for name in SHARES if name != label])
            parts.insert(rng.randrange(2), _one_of(_FINE[other], rng))
        text = f"{_one_of(_OPENINGS, rng)} {', but '.join(parts)}. {_one_of(_CLOSINGS, rng)}"
        text = text.format(thing=_one_of(_THINGS, rng), number=rng.randrange(100)).strip()
        found.setdefault(text, rng.choice(list(SHARES)) if rng.random() < 1 / 30 else label)
    rows = [{"text": text, "label": label} for text, label in found.items()]
    return rng.sample(rows, count)


def _one_of(choices: str, rng: random.Random) -> str:
    return rng.choice(choices.split("|")).strip()
