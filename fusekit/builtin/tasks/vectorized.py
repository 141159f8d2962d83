"""Base class of the built-in tasks that compute their answers for a whole batch."""

from abc import abstractmethod

import numpy as np

from fusekit import Answer, State, Task


class VectorizedTask(Task):
    """Implements both `answer` and `answer_batch` with `_compute_answers`."""

    @abstractmethod
    def _compute_answers(self, outputs: np.ndarray, calibration: State) -> list[Answer]:
        """Calibrate `outputs` of shape [records, outputs], and return one answer per row."""

    def answer(self, outputs: np.ndarray, calibration: State) -> Answer:
        return self._compute_answers(outputs[None], calibration)[0]

    def answer_batch(self, outputs: np.ndarray, calibration: State) -> list[Answer]:
        # A plugin that overrides `answer` must be called for every record.
        if type(self).answer is not VectorizedTask.answer:
            return super().answer_batch(outputs, calibration)
        return self._compute_answers(outputs, calibration)
