from collections import Counter, defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from fusekit import Classification, Dataset, File, Record
from fusekit.core.config.schema import DataSection
from fusekit.data.deduplication.duplicates import identify_samples
from fusekit.data.splits import assign_splits


def make_record(name, label, content=None, **fields):
    return Record(name, {"image": File((content or name).encode())}, label, **fields)


def compute_splits(records, *, is_table=False, **options):
    samples, _ = identify_samples(
        Dataset(list(records), {"image": "image", "text": "text"}, is_table=is_table)
    )
    included, notes = assign_splits(samples, DataSection(**options), Classification())
    return {sample.record.id: sample.split for sample in included}, " ".join(notes)


def make_class_records(*sizes):
    return [
        make_record(f"{label}/{index}", str(label))
        for label, size in enumerate(sizes)
        for index in range(size)
    ]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.integers(8, 60), min_size=2, max_size=6), st.integers(0, 99), st.randoms())
def test_random_split_is_stratified_exact_and_order_independent(sizes, seed, rng):
    records = make_class_records(*sizes)
    train, val = sum(sizes) // 2, sum(sizes) // 5
    splits, _ = compute_splits(records, train=train, val=val, split_seed=seed)
    assert Counter(splits.values()) == {"train": train, "val": val, "test": sum(sizes) - train - val}
    for label, size in enumerate(sizes):
        assert abs(sum(splits[f"{label}/{index}"] == "train" for index in range(size)) - size / 2) <= 1.5
    rng.shuffle(records)
    assert compute_splits(records, train=train, val=val, split_seed=seed)[0] == splits


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.none() | st.integers(0, 15)), min_size=10, max_size=60),
    st.booleans(),
    st.randoms(),
)
def test_shared_file_or_group_is_in_one_split(rows, has_splits, rng):
    records = [
        make_record("a", "a", split="train" if has_splits else None),
        make_record("b", "b", split="train" if has_splits else None),
    ]
    for index, (photo, group) in enumerate(rows):
        inputs = {"image": File(bytes([photo])), "text": f"row {index}"}
        given_split = rng.choice(["train", "val", "test"]) if has_splits else None
        records.append(
            Record(str(index), inputs, rng.choice("ab"), given_split, None if group is None else str(group))
        )
    splits, _ = compute_splits(records, is_table=True)
    splits_by_link = defaultdict(set)
    for index, (photo, group) in enumerate(rows):
        for link in {("photo", photo), ("group", group)} - {("group", None)} if str(index) in splits else ():
            splits_by_link[link].add(splits[str(index)])
    assert all(len(split) == 1 for split in splits_by_link.values())


def test_seed_changes_split():
    assert (
        compute_splits(make_class_records(20, 20), split_seed=1)[0]
        != compute_splits(make_class_records(20, 20), split_seed=2)[0]
    )


def test_folds_put_every_record_in_test_once():
    test_ids = [
        name
        for fold in range(4)
        for name, split in compute_splits(make_class_records(9, 14), folds=4, fold=fold)[0].items()
        if split == "test"
    ]
    assert sorted(test_ids) == sorted(record.id for record in make_class_records(9, 14))


def test_exact_duplicates_are_counted_once():
    records = make_class_records(10, 10)
    splits, notes = compute_splits(
        records + [make_record(f"copy/{record.id}", record.label, record.id) for record in records]
    )
    assert splits == compute_splits(records)[0]
    assert "Duplicates counted once: 20" in notes


def test_duplicates_with_conflicting_labels_are_reported_and_excluded():
    splits, notes = compute_splits([*make_class_records(5, 5), make_record("stray", "1", "0/0")])
    assert len(splits) == 9
    assert "0/0 (0) = stray (1)" in notes


def test_overlap_is_removed_from_train_unless_keep_overlaps():
    records = [make_record(name, name[0], split="train") for name in ("a1", "a2", "b1")]
    records += [make_record("a3", "a", split="val"), make_record("again", "a", "a1", split="test")]
    assert compute_splits(records)[0] == {"a2": "train", "b1": "train", "a3": "val", "again": "test"}
    with_overlaps, notes = compute_splits(records, keep_overlaps=True)
    assert with_overlaps == {record.id: record.split for record in records}
    assert "kept as asked: 1 (a1)" in notes


def test_train_only_records_are_never_held_out():
    pseudo_labelled = [make_record(f"guess{index}", str(index % 2), train_only=True) for index in range(30)]
    splits, _ = compute_splits(make_class_records(10, 10) + pseudo_labelled)
    assert {splits[record.id] for record in pseudo_labelled} == {"train"}
    assert {"val", "test"} < set(splits.values())


def test_empty_texts_are_not_duplicates():
    records = [Record(str(index), {"text": ""}, str(index % 2)) for index in range(10)]
    assert len(compute_splits(records, is_table=True)[0]) == 10
