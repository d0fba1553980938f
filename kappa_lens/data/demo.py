"""Generate the demo's questions, such as "Which of these is a fruit?", from word lists."""

import random

from kappa_lens.data.questions import Question, QuestionSet

_WORDS = {
    "a fruit": "apple banana cherry grape lemon mango peach pear plum melon apricot kiwi papaya "
    "pineapple strawberry raspberry blueberry fig watermelon grapefruit tangerine guava "
    "pomegranate nectarine",
    "an animal": "dog cat horse cow sheep goat pig lion tiger bear wolf fox rabbit deer monkey "
    "elephant giraffe zebra camel squirrel donkey leopard otter kangaroo",
    "a country": "France Germany Spain Italy Japan Brazil Canada Mexico Egypt India Kenya Norway "
    "Sweden Poland Greece Peru Argentina Vietnam Thailand Nigeria Portugal Ireland Finland Morocco",
    "a color": "red blue green yellow purple pink brown black white gray violet indigo crimson "
    "scarlet beige maroon teal cyan magenta turquoise mauve azure lilac tan",
    "a vehicle": "car bus truck train bicycle motorcycle van taxi tram boat ship airplane "
    "helicopter scooter tractor ferry ambulance jeep yacht submarine canoe limousine wagon sedan",
    "a job": "doctor teacher nurse lawyer farmer pilot chef dentist engineer plumber carpenter "
    "baker butcher waiter architect accountant librarian mechanic electrician journalist surgeon "
    "tailor cashier firefighter",
    "a part of the body": "arm leg hand foot knee elbow shoulder finger toe ankle wrist neck nose "
    "ear eye mouth chin thumb hip stomach lung liver tongue forehead",
    "a musical instrument": "piano guitar violin drum flute trumpet cello harp clarinet saxophone "
    "trombone banjo oboe tuba accordion harmonica ukulele bassoon xylophone viola mandolin "
    "tambourine bagpipes sitar",
    "a piece of clothing": "shirt dress skirt jacket coat sweater hat scarf glove sock jeans "
    "trousers blouse vest hoodie cardigan shorts pajamas raincoat robe tuxedo gown mitten apron",
    "a sport": "soccer tennis golf basketball baseball hockey rugby volleyball boxing swimming "
    "skiing wrestling badminton archery fencing rowing surfing cycling judo karate gymnastics "
    "softball lacrosse handball",
}
_TEMPLATES = ("Which of these is {}?", "Which one is {}?", "Pick the word that names {}.")
_WORDS_PER_SPLIT = {"train": 14, "validation": 4, "test": 6}


def demo_questions(seed: int = 0) -> QuestionSet:
    """Make a three-option question of each word. No word, right or wrong, is in two splits."""
    rng = random.Random(int(seed))
    unused = {kind: rng.sample(words.split(), len(words.split())) for kind, words in _WORDS.items()}
    questions = []
    for split, count in _WORDS_PER_SPLIT.items():
        pool = {kind: [words.pop() for _ in range(count)] for kind, words in unused.items()}
        for kind, words in pool.items():
            for word in words:
                others = rng.sample([other for other in pool if other != kind], 2)
                options = [rng.choice(pool[other]) for other in others]
                answer = rng.randrange(3)
                options.insert(answer, word)
                text = rng.choice(_TEMPLATES).format(kind)
                category = kind.split(maxsplit=1)[1]
                questions.append(
                    Question(text, options, answer, id=word, split=split, category=category)
                )
    return QuestionSet(tuple(questions), "demo (generated questions)")
