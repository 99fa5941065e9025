"""Made-up requests to a housing association's agent. A topic has its own words, in frames that all share."""

TOPICS = {
    "heating": "boiler radiator thermostat heating cold warm",
    "rent": "rent payment arrears standing order monthly",
    "keys": "keys locked locksmith door spare latch",
    "noise": "neighbour noise music party loud night",
    "parking": "parking permit garage vehicle space visitor",
    "leak": "leak ceiling dripping pipe water plumber",
    "pets": "puppy kitten animal permission keeping rabbit",
    "rubbish": "rubbish recycling collection bins bulky waste",
    "moving": "notice moving leaving deposit inventory ending",
    "garden": "garden hedge fence lawn overgrown trees",
    "lift": "lift elevator stuck stairs floor wheelchair",
    "mould": "mould damp condensation walls bathroom ventilation",
    "internet": "broadband internet fibre cable router install",
    "pests": "mice wasps cockroaches nest traps infestation",
    "power": "electricity socket fuse meter lights power",
    "windows": "window glass cracked glazing frame draught",
    "insurance": "insurance contents cover claim premium policy",
    "lodger": "lodger sublet partner household adding guest",
    "alarm": "smoke alarm beeping battery detector fire",
    "post": "parcel letters mailbox courier postman delivery",
}
FRAMES = (
    "can you help me with the {} and the {} {}",
    "I have a question about my {} {} and {}",
    "what should I do about the {} {} {}",
    "please tell me more about {} or {} {}",
    "who do I ask about a {} {} with {}",
)
JAPANESE = {
    "暖房": ["暖房", "給湯器", "温度調節", "ストーブ"],
    "家賃": ["家賃", "口座振替", "滞納", "支払期限"],
    "鍵": ["合鍵", "玄関錠", "紛失", "オートロック"],
    "騒音": ["騒音", "隣人", "深夜", "楽器演奏"],
    "駐車": ["駐車場", "車庫証明", "来客用", "バイク"],
    "漏水": ["漏水", "天井", "配管", "水道業者"],
    "退去": ["退去", "敷金", "解約予告", "原状回復"],
    "害虫": ["害虫", "駆除", "殺虫剤", "ゴキブリ"],
}
JAPANESE_FRAMES = (
    "{}と{}について教えてください",
    "{}の{}はどうすればいいですか",
    "{}や{}のことで相談があります",
)


def skewed_topics(topics, count, rng):
    return rng.choices(list(topics), [rank**-1.5 for rank in range(1, len(topics) + 1)], k=count)


def request_about(topic, rng):
    return rng.choice(FRAMES).format(*rng.sample(TOPICS[topic].split(), 3))


def requests(count, rng):
    return [request_about(topic, rng) for topic in skewed_topics(TOPICS, count, rng)]


def answered(count, rng, topics=TOPICS):
    """Turns whose answers keep to their requests' topics."""
    return [
        {
            "user_text": request_about(topic, rng),
            "answer": f"As to {' '.join(rng.sample(TOPICS[topic].split(), 4))}.",
        }
        for topic in skewed_topics(topics, count, rng)
    ]


def topics_in(texts):
    words = {word for text in texts for word in text.split()}
    return {topic for topic, own in TOPICS.items() if words & set(own.split())}


def junk(rng):
    mash = "".join(rng.choices("sdfghjkqwxz", k=rng.randrange(6, 14)))
    return rng.choice([mash, rng.randbytes(10).hex(), str(rng.randrange(10**9))])
