import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import fusekit
from tests.factories import WORDS, make_page

TEXTS = [make_page(label, seed)[1] + " Ünï 文書" * (seed % 2) for label in WORDS for seed in range(5)]


def fit_and_encode(training_texts, texts, **options):
    encoder = fusekit.create("encoders", "tfidf", width=20, **options)
    encoder.setup(encoder.fit(training_texts))
    return encoder(encoder.collate([encoder.prepare(text) for text in texts])).detach().numpy()


@pytest.mark.parametrize(
    ("options", "sklearn_options"),
    [
        ({"words": [1, 2], "characters": []}, {"ngram_range": (1, 2), "token_pattern": r"\w+"}),
        (
            {"words": [], "characters": [2, 3, 4]},
            {
                "ngram_range": (2, 4),
                "analyzer": "char",
                "preprocessor": lambda text: f"\n{text}\n",
            },
        ),
    ],
)
def test_similarities_match_sklearn(options, sklearn_options):
    texts = [*TEXTS, "an unseen letter: dear sir, thank you"]
    vectorizer = TfidfVectorizer(sublinear_tf=True, min_df=2, **sklearn_options).fit(TEXTS)
    expected = (vectorizer.transform(texts) @ vectorizer.transform(TEXTS).T).toarray()
    actual = fit_and_encode(TEXTS, texts, shapes=[], opening=0, **options)
    np.testing.assert_allclose(actual @ actual[:-1].T, expected, atol=2e-3)


@pytest.mark.parametrize("training_texts", [TEXTS, ["", ""], []])
def test_empty_text_encodes_to_zeros(training_texts):
    assert not fit_and_encode(training_texts, ["", " \n"]).any()


@pytest.mark.parametrize(
    ("options", "similar", "dissimilar"),
    [
        ({"shapes": [3], "opening": 0}, "SUBJECT: Budget, 31 Été", "ref meeting 12 may"),
        ({"shapes": [], "opening": 8}, "ref: meat and more", "FYI. REF: Meeting, 12 May"),
    ],
)
def test_shape_and_opening_features_ignore_other_differences(options, similar, dissimilar):
    text = "REF: Meeting, 12 May"
    reference, similar_vector, dissimilar_vector = fit_and_encode(
        [text, text, dissimilar, dissimilar], [text, similar, dissimilar], words=[], characters=[], **options
    )
    assert reference @ similar_vector == pytest.approx(1, abs=1e-2)
    assert reference @ dissimilar_vector < 0.5


@pytest.mark.parametrize("trained", [False, True])
def test_state_dict_omits_only_unmodified_projection(trained):
    encoder, restored = (fusekit.create("encoders", "tfidf", width=4) for _ in range(2))
    state = encoder.fit(TEXTS)
    for module in (encoder, restored):
        module.setup(state)
        module.requires_grad_(False)
    encoder.bag.weight += trained
    assert list(encoder.state_dict()) == ["bag.weight"] * trained
    restored.load_state_dict(encoder.state_dict())
    assert restored.bag.weight.equal(encoder.bag.weight)
