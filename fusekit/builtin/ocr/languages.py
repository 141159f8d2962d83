"""Language identification from words that were recognized with another language's model."""

import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean

from fusekit import Word

# Frequent words of letters and invoices, without diacritics, which the English model drops.
_MARKER_TEXTS = {
    "eng": "the and for you your with from that this are was were have has will not our which been please "
    "thank dear",
    "deu": "der das und ist nicht mit von fur fiir wir sie ihre ihr ihnen ihren eine einen einer auf dem "
    "des bei zum zur vom aus nach uber iiber sind wird werden haben bitte sehr geehrte geehrter "
    "freundlichen vielen dank danke rechnung betrag summe mwst gesamt kunde herr frau oder auch sich "
    "unsere unser wurde konnen munchen koln marz",
    "fra": "les des une est pour dans avec vous nous votre vos notre sur par pas qui que aux cette sont "
    "etre tres monsieur merci facture montant veuillez cordialement",
    "spa": "los las del una por para con que como esta este sus usted senor senora gracias factura fecha "
    "importe pero muy hemos nuestro estimado atentamente",
    "ita": "della delle degli dei del che una con sono gli nel nella alla questo questa grazie fattura "
    "importo gentile cordiali saluti anche essere",
    "por": "dos das uma com para por que nao sao voce seu sua pelo pela obrigado fatura senhor mais foi "
    "nosso prezado atenciosamente",
    "nld": "het een van voor niet zijn wij aan ook bij naar deze wordt heeft geachte vriendelijke groet "
    "factuur bedrag btw",
    "pol": "nie jest sie dla oraz przez jako ktory tego przy prosimy faktura kwota razem dnia szanowni",
    "ces": "pro jsou jsme nebo jako ktery ktere podle bude byl prosim faktura castka celkem vazeny",
    "swe": "och att som inte har ett fran eller ska kommer vanliga halsningar faktura belopp",
    "dan": "ikke det som har til fra eller skal vil jeg venlig hilsen faktura kaere efter",
    "nor": "ikke det som har til fra eller skal vil jeg vennlig hilsen faktura kjaere etter",
    "fin": "etta ovat oli kun tai myos mutta tama kanssa kiitos lasku yhteensa terveisin",
    "hun": "hogy nem egy meg vagy csak mint szerint kerjuk szamla osszeg tisztelt",
    "ron": "pentru este din sunt sau prin acest aceasta dumneavoastra factura multumim",
    "tur": "bir ile icin olarak olan daha gibi sayin fatura toplam tarih tutar lutfen",
}
MARKER_WORDS = {code: frozenset(text.split()) for code, text in _MARKER_TEXTS.items()}
# The English model's output for ü, ö and ß inside a word: Riickgabe, Schéne, StraBe, Wei&.
MISREAD_GERMAN = re.compile(
    r"[b-df-hj-np-tz]ii(?!ng)[b-hk-t]|[a-z]{2}[B&]e?n?$|^[A-Z][a-z]*6[a-z]{3}|[Ss]tra(?:ss|f.?|[bk])e$"
)

# Keys are the script names that Tesseract's script detection reports.
SCRIPT_LANGUAGES = {
    "Cyrillic": ("rus", "ukr", "bul", "srp"),
    "Greek": ("ell",),
    "Arabic": ("ara", "fas"),
    "Hebrew": ("heb",),
    "Han": ("chi_sim", "chi_tra", "jpn"),
    **dict.fromkeys(("Japanese", "Hiragana", "Katakana"), ("jpn",)),
    **dict.fromkeys(("Korean", "Hangul"), ("kor",)),
    "Thai": ("tha",),
    "Devanagari": ("hin", "mar"),
    "Bengali": ("ben",),
    "Tamil": ("tam",),
    "Telugu": ("tel",),
    "Kannada": ("kan",),
    "Malayalam": ("mal",),
    "Armenian": ("hye",),
    "Georgian": ("kat",),
}
NON_LATIN_LANGUAGES = tuple(dict.fromkeys(code for codes in SCRIPT_LANGUAGES.values() for code in codes))
DETECTABLE_LANGUAGES = (*MARKER_WORDS, *NON_LATIN_LANGUAGES)

MIN_MARKER_SCORE = 3
MIN_MARKER_CONFIDENCE = 0.4
MIN_MIXED_MARKER_SCORE = 10
"""The score at which a language is detected even on a page that is mostly English."""
MIN_WORD_COUNT = 3
MIN_LEGIBLE_CONFIDENCE = 0.6
MAX_ENGLISH_FRACTION = 0.01


def detect_latin_languages(words: Sequence[Word]) -> list[str]:
    """Return the codes of the non-English languages whose marker words score highest in `words`."""
    texts = {word.text.strip(".,:;!?()\"'") for word in words if word.confidence >= MIN_MARKER_CONFIDENCE}
    tokens = set(map(_normalize_token, texts))
    # Short words match OCR noise more often, so they get half the weight.
    scores = {
        code: sum(1 + (len(token) > 4) for token in tokens & markers)
        for code, markers in MARKER_WORDS.items()
    }
    scores["deu"] += len({word.text for word in words if MISREAD_GERMAN.search(word.text.rstrip(".,"))})
    english_score, best_score = scores.pop("eng"), max(scores.values())
    min_score = min(max(MIN_MARKER_SCORE + len(tokens) // 100, english_score + 1), MIN_MIXED_MARKER_SCORE)
    return [code for code, score in scores.items() if score == best_score >= min_score]


def is_gibberish(words: Sequence[Word]) -> bool:
    """Return whether `words` have low confidence and, unlike a poor English scan, no English markers."""
    long_words = _select_long_words(words)
    english_count = sum(word.text.lower() in MARKER_WORDS["eng"] for word in long_words)
    return (
        len(long_words) >= MIN_WORD_COUNT
        and compute_mean_confidence(words) < MIN_LEGIBLE_CONFIDENCE
        and english_count <= MAX_ENGLISH_FRACTION * len(long_words)
    )


def compute_mean_confidence(words: Sequence[Word]) -> float:
    """Return the length-weighted mean confidence of `words`, ignoring those without letters."""
    words = [word for word in words if any(map(str.isalpha, word.text))]
    return fmean([word.confidence for word in words], [len(word.text) for word in words]) if words else 0.0


def _select_long_words(words: Sequence[Word]) -> list[Word]:
    return [word for word in words if sum(map(str.isalpha, word.text)) >= 3]


def _normalize_token(text: str) -> str:
    return unicodedata.normalize("NFD", text.lower()).encode("ascii", "ignore").decode()
