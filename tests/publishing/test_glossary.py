from hypothesis import given
from hypothesis import strategies as st
from sample_course import GLOSSARY

from coursekit.publishing.glossary import GlossaryTerms, read_entries

ENTRIES = read_entries(GLOSSARY)


def found(text, chapter=None):
    return [(text[start:end], entry.names[0]) for start, end, entry in GlossaryTerms(ENTRIES, chapter).mentions(text)]


def test_an_entry_is_read_as_plain_text_without_its_links():
    assert [(each.names, each.sense, each.definition, each.chapters) for each in ENTRIES[::3]] == [
        (("bandwidth",), "", "Bytes a second. It is 1/\\beta.", {1}),
        (("switch",), "in a network", "A box.", {1}),
    ]
    assert read_entries("**Bold** words.\n\n```\n\n**code**. No entry.\n\n```\n") == []


def test_the_longest_name_wins_in_any_of_its_spellings():
    assert found("Bus\nbandwidth, busbw and NICs") == [
        ("Bus\nbandwidth", "bus bandwidth"),
        ("busbw", "bus bandwidth"),
        ("NICs", "NIC"),
    ]
    assert found("a SuperNIC, nice, nic, bandwidth-bound") == []


def test_a_word_with_a_sense_is_a_term_only_in_its_chapters():
    assert found("two switches", 1) == [("switches", "switch")]
    assert found("two switches", 2) == found("two switches") == []


def test_bold_words_define_a_term_only_if_they_are_all_of_it():
    terms = GlossaryTerms(ENTRIES, 1)
    assert terms.defined_by("Bus bandwidth (BB)") == terms.defined_by("busbw.") == ENTRIES[1]
    assert terms.defined_by("More bandwidth.") is None
    assert not list(GlossaryTerms([], 1).mentions("bandwidth"))


@given(st.lists(st.sampled_from(["bus", "bandwidth", "NIC", "x", "switch"])))
def test_every_occurrence_is_found_once(words):
    assert len(found(" ".join(words), 1)) == sum(word in ("bandwidth", "NIC", "switch") for word in words)
