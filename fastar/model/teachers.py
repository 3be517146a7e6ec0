"""The teachers of a model: a committee, or an ensemble around a true teacher.

Vectors are rows of coordinates in an orthonormal frame. Other packages use only the interface
`Teachers`, and never test for a subclass.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastar.errors import SpecError
from fastar.model.matrices import GRAM_ROUNDOFF, factorize_gram_matrix, parse_gram_matrix
from fastar.numerics.arrays import Floats
from fastar.problem import Arrays, ResultField
from fastar.rules.contract import Parameter, Rule

_MAX_SIMULATED_TEACHERS = 10_000


class LabellingTeachers(NamedTuple):
    """The teachers that label a simulation's patterns, as its kernels read them."""

    B: Floats
    is_drawn_at_random: bool = False  # whether each pattern uses one random teacher, or all
    hidden_axis_count: int = 0  # leading axes of the frame that are true teachers and label nothing
    is_sign_flipped: bool = False  # whether each is the first axis with random components negated


class Teachers(ABC):
    """The geometry of a model's teachers, and the datasets that describe students against them."""

    keys: ClassVar[Mapping[str, Parameter]] = {}  # the scalar keys that they add to `[model]`
    matrix_keys: ClassVar[Mapping[str, float]] = {}  # the matrix keys, with their defaults
    fixed: ClassVar[Mapping[str, int]] = {}  # those of K, M and L that they fix
    are_exchangeable: ClassVar[bool]  # whether a symmetric rule may permute the tracked vectors
    weight_space_feature: ClassVar[str | None] = None  # a feature that overlaps cannot represent

    T: Floats  # the overlaps of the tracked vectors

    @classmethod
    @abstractmethod
    def build(cls, settings: Mapping[str, Any]) -> Teachers:
        """Return the teachers that `settings`, all keys of `[model]`, describe."""

    @property
    @abstractmethod
    def tracked_vectors(self) -> Floats:
        """The vectors with which the overlaps R are taken. They span the frame's first axes."""

    @property
    def true_vectors(self) -> Floats:
        """The teachers that define the error."""
        return self.tracked_vectors

    @property
    def observed_vectors(self) -> Floats:
        """The teachers whose fields the rule reads, for N → ∞."""
        return self.true_vectors

    def compute_initial_overlaps(self, R0: Floats) -> Floats:
        """Return R, given the students' overlaps `R0` with the true teachers."""
        return R0

    @abstractmethod
    def get_axes(self, K: int) -> Arrays:
        """Return the coordinates of the axes in `declare_datasets`, for `K` students."""

    @abstractmethod
    def declare_datasets(self, *leading: str) -> dict[str, ResultField]:
        """Return the datasets in which a result stores states, with the axes `leading` first."""

    @abstractmethod
    def compute_datasets(self, Q: Floats, R: Floats, rho: Floats) -> Arrays:
        """Return the values of the declared datasets from the overlaps and the cosines `rho`."""

    @abstractmethod
    def build_labelling_teachers(self) -> LabellingTeachers:
        """Return the teachers of a simulation. They may be large, so they are not cached."""

    @abstractmethod
    def count_vectors(self) -> int:
        """Return the number of true and labelling teachers. Raise `SpecError` if too many."""

    def count_frame_axes(self) -> int:
        """Return how many axes of the frame a simulation needs for the teachers."""
        return self.count_vectors()


@dataclass(eq=False)
class Committee(Teachers):
    """M teachers with overlaps `T` that label each pattern together. All are tracked and true."""

    matrix_keys: ClassVar = {"T": 1.0}
    are_exchangeable = True

    T: Floats

    @classmethod
    def build(cls, settings: Mapping[str, Any]) -> Self:
        T = parse_gram_matrix(
            "model.T", settings.get("T", cls.matrix_keys["T"]), int(settings["M"])
        )
        m = T.diagonal().argmin()
        if T[m, m] <= 0:
            raise SpecError(
                f"model.T: a teacher cannot have zero length, but T[{m}][{m}] is {T[m, m]:g}"
            )
        return cls(T)

    @cached_property
    def tracked_vectors(self) -> Floats:
        return factorize_gram_matrix(self.T)

    def get_axes(self, K: int) -> Arrays:
        student, teacher = np.arange(K), np.arange(len(self.T))
        return {"student": student, "student2": student, "teacher": teacher, "teacher2": teacher}

    def declare_datasets(self, *leading: str) -> dict[str, ResultField]:
        return {
            "Q": ResultField((*leading, "student", "student2")),
            "R": ResultField((*leading, "student", "teacher")),
            "rho": ResultField((*leading, "student", "teacher")),
            "T": ResultField(("teacher", "teacher2")),
        }

    def compute_datasets(self, Q: Floats, R: Floats, rho: Floats) -> Arrays:
        return {"Q": Q, "R": R, "rho": rho, "T": self.T}

    def build_labelling_teachers(self) -> LabellingTeachers:
        return LabellingTeachers(self.tracked_vectors)

    def count_vectors(self) -> int:
        return len(self.T)


@dataclass(eq=False)
class Ensemble(Teachers):
    """A true teacher, and `count` members with cosine `R_B` to it and `q` to each other.

    One random member labels each pattern. The true teacher and the members' mean are tracked.
    """

    keys: ClassVar = {
        "teachers": Parameter(integer=True, at_least=1, infinite=True),
        "R_B": Parameter(at_least=-1, at_most=1),
        "q": Parameter(lambda model: model["R_B"] ** 2, at_least=-1, at_most=1),
        "construction": Parameter("exact", choices=("exact", "sign-flip")),
    }
    fixed: ClassVar = {"K": 1, "M": 1}
    are_exchangeable = False

    count: float
    R_B: float
    q: float

    @classmethod
    def build(cls, settings: Mapping[str, Any]) -> Ensemble:
        subclass = {"exact": Ensemble, "sign-flip": SignFlipEnsemble}[settings["construction"]]
        return subclass(settings["teachers"], settings["R_B"], settings["q"])

    def __post_init__(self) -> None:
        if self.mean_overlap < self.R_B**2 - GRAM_ROUNDOFF:
            min_q = self.R_B**2 - (1 - self.R_B**2) / (self.count - 1)
            raise SpecError(
                f"model.q: {self.count:g} teachers with R_B = {self.R_B:g} need "
                f"q ≥ {min_q:.6g}, not {self.q:g}"
            )
        self.T = self.tracked_vectors @ self.tracked_vectors.T

    @property
    def mean_overlap(self) -> float:
        """q̄, the squared length of the ensemble's mean."""
        return self.q + (1 - self.q) / self.count

    @cached_property
    def tracked_vectors(self) -> Floats:
        perpendicular = math.sqrt(max(self.mean_overlap - self.R_B**2, 0.0))
        return np.array([[1.0, 0.0], [self.R_B, perpendicular]])

    @property
    def true_vectors(self) -> Floats:
        return self.tracked_vectors[:1]

    @property
    def observed_vectors(self) -> Floats:
        """Any one member: the mean, plus a component orthogonal to the student."""
        return np.array([[*self.tracked_vectors[1], math.sqrt(max(1 - self.mean_overlap, 0.0))]])

    def compute_initial_overlaps(self, R0: Floats) -> Floats:
        """Return R for a student that overlaps the members only through the true teacher."""
        return R0 * self.T[0]

    def get_axes(self, K: int) -> Arrays:
        return {}

    def declare_datasets(self, *leading: str) -> dict[str, ResultField]:
        return dict.fromkeys(("length", "R_J", "R_BJ"), ResultField(leading))

    def compute_datasets(self, Q: Floats, R: Floats, rho: Floats) -> Arrays:
        return {"length": np.sqrt(Q[..., 0, 0]), "R_J": rho[..., 0, 0], "R_BJ": rho[..., 0, 1]}

    def build_labelling_teachers(self) -> LabellingTeachers:
        """Return the vertices of a regular simplex centred on the mean."""
        count = int(self.count)
        B = np.zeros((count, count + 1))
        B[:, :2] = self.tracked_vectors[1]
        k = np.arange(1, count)  # Helmert's matrix, written in place: B may take 800 MB
        scale, lengths = math.sqrt(1 - self.q), np.sqrt(k * (k + 1))
        vertices, upper_entries = B[:, 2:], scale * (1 / lengths)
        for m in range(count - 1):
            vertices[m, m:] = upper_entries[m:]
        vertices[k, k - 1] = scale * (-k / lengths)
        return LabellingTeachers(B, is_drawn_at_random=True, hidden_axis_count=1)

    def count_vectors(self) -> int:
        if self.count > _MAX_SIMULATED_TEACHERS:
            raise SpecError(
                f"model.teachers: a simulation takes at most {_MAX_SIMULATED_TEACHERS}, not "
                f"{self.count:g}; only the theory takes more, or inf"
            )
        return int(self.count) + 1


class SignFlipEnsemble(Ensemble):
    """Hara and Miyoshi's ensemble.

    Each member is the true teacher with each component negated with probability (1 − R_B)/2.
    """

    weight_space_feature = "the sign-flip construction"

    def __post_init__(self) -> None:
        super().__post_init__()
        if abs(self.q - self.R_B**2) > GRAM_ROUNDOFF:
            raise SpecError(
                f"model.q: the sign-flip construction gives q = R_B² = {self.R_B**2:g}, "
                f"not {self.q:g}"
            )

    def build_labelling_teachers(self) -> LabellingTeachers:
        """Return the mean for every member. The simulation draws their remaining components."""
        B = np.tile(self.tracked_vectors[1], (int(self.count), 1))
        return LabellingTeachers(
            B, is_drawn_at_random=True, hidden_axis_count=1, is_sign_flipped=True
        )

    def count_frame_axes(self) -> int:
        return len(self.tracked_vectors)


_TEACHERS_CLASSES: dict[str, type[Teachers]] = {"committee": Committee, "ensemble": Ensemble}


def get_teachers_class(rule: Rule) -> type[Teachers]:
    """Return the subclass of `Teachers` that `rule.teachers` names."""
    return _TEACHERS_CLASSES[rule.teachers]
