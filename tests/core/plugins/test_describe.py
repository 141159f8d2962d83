import fusekit
from fusekit.inference.prediction import Prediction


def test_task_describe_omits_reserved_prediction_keys():
    prediction = Prediction(path="a.pdf", grade=3, pages=2, pages_read=2, early_exit=False)
    assert fusekit.Task.describe(fusekit.Multilabel(), prediction) == "grade 3"
