"""The words that a paragraph's subject is known by. A word that is not here makes no question."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


# Each nationality, with the other words that would hint at it.
_BRITAIN = "British, English, Scottish, Welsh, Irish, Britain, England, Scotland, Wales, Ireland, UK, London"
NATIONALITIES = {
    name: (name, *_words(hints))
    for name, hints in {
        "American": "America, United States, U.S., US, New York, Los Angeles, California, Hollywood",
        "Argentine": "Argentin",
        "Australian": "Australia",
        "Austrian": "Austria, German",
        "Belgian": "Belgium",
        "Brazilian": "Brazil",
        "British": _BRITAIN,
        "Canadian": "Canada",
        "Chinese": "China, Hong Kong, Taiwan",
        "Czech": "Bohemia",
        "Danish": "Denmark",
        "Dutch": "Netherlands",
        "English": _BRITAIN,
        "Finnish": "Finland",
        "French": "France",
        "German": "Austria, Prussia",
        "Greek": "Greece",
        "Hungarian": "Hungary",
        "Indian": "India",
        "Iranian": "Iran, Persia",
        "Irish": _BRITAIN,
        "Israeli": "Israel",
        "Italian": "Italy",
        "Japanese": "Japan",
        "Mexican": "Mexico",
        "Norwegian": "Norway",
        "Polish": "Poland",
        "Portuguese": "Portugal",
        "Romanian": "Romania",
        "Russian": "Russia, Soviet",
        "Scottish": _BRITAIN,
        "South Korean": "Korea",
        "Spanish": "Spain",
        "Swedish": "Sweden",
        "Swiss": "Switzerland",
        "Turkish": "Turkey",
        "Welsh": _BRITAIN,
    }.items()
}

# Occupations, with the starts of words that would hint at them.
_MUSIC = "music, sing, sang, song, band, album, vocal, guitar, compos, record, rap, pian, drum, opera"
_SCREEN = "film, act, direct, produc, screen, movie, television, TV, comed, star, role, documentar, theat"
_WRITING = "writ, wrote, author, novel, poe, book, journal, essay, play, publish, edit, column, stor, lyric"
_SPORT = "player, played, sport, athlet, coach, champion, league, team"
OCCUPATIONS = {
    name: (name, *_words(hints))
    for names, hints in {
        "singer, songwriter, musician, guitarist, composer, rapper, pianist, drummer": _MUSIC,
        "actor, actress, director, screenwriter, filmmaker, comedian": _SCREEN,
        "producer": f"{_SCREEN}, {_MUSIC}",
        "writer, author, novelist, poet, journalist, playwright, essayist": _WRITING,
        "tennis player, basketball player, baseball player, ice hockey player": _SPORT,
        "footballer, cricketer, boxer, wrestler, golfer, racing driver": f"{_SPORT}, football, wrestl, rac",
        "politician": "politic, elect, senat, minister, governor, president, mayor, parliament, congress",
        "lawyer": "law, attorney, judge, legal, politic",
        "painter, photographer, architect": "paint, art, photo, design",
        "physicist, chemist, mathematician, astronomer, economist": "scien, physic, chemi, math, professor",
        "historian, philosopher": "histor, philosoph, professor, scholar",
        "astronaut": "space, cosmonaut",
    }.items()
    for name in _words(names)
}
# Two people share a profession if they have any two of one of these, so a question about it is ambiguous.
NEAR_SYNONYMS = tuple(
    frozenset(_words(names))
    for names in (
        "actor, actress",
        "director, filmmaker",
        "writer, author, novelist, poet, playwright, essayist, screenwriter, journalist",
        "singer, songwriter, musician, guitarist, composer, rapper, pianist, drummer",
    )
)

# Kinds of thing, by family. One of a family is never said not to be another of it.
KINDS = {
    name: _words(names)
    for names in (
        "film, documentary, television series, sitcom, miniseries",
        "album, song, single",
        "band, duo, trio, quartet",
        "opera, musical, play",
        "novel, book",
        "magazine, newspaper, journal",
        "video game, board game",
        "genus, species",
        "dog breed",
        "university, college, school",
        "company, airline, record label, restaurant chain",
        "football club",
        "airport",
        "skyscraper, building, tower, hotel, museum, shopping mall, stadium",
        "city, town, village",
        "mountain, peak",
        "river, canal",
        "highway, road, bridge",
        "park",
        "lake, reservoir",
        "island",
    )
    for name in _words(names)
}
# "A French film" is of that country, and "a French novel" may only be in its language.
KINDS_WITH_NATIONALITY = frozenset(_words("person, film, band, company, airline"))
GENRES = {
    "film": _words("comedy, drama, horror, documentary, thriller, action, western, musical, science fiction"),
    "band": _words("rock, metal, punk, pop, jazz, folk, country, hip hop"),
}
