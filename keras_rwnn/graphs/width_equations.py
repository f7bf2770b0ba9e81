"""Linear equations between layer widths, solved so that every width stays a positive integer."""

from collections import Counter
from collections.abc import Iterable, Sequence

# A channel count: maps variable indices and `CONSTANT` to positive integer coefficients.
type Expression = Counter[int]

CONSTANT = -1


def create_constant(value: int) -> Expression:
    return Counter({CONSTANT: value})


def sum_expressions(expressions: Iterable[Expression], factor: int = 1) -> Expression:
    """Return `factor` times the sum of `expressions`."""
    total: Expression = sum(expressions, Counter())
    return Counter({term: factor * coefficient for term, coefficient in total.items()})


def evaluate_expression(expression: Expression, values: Sequence[int]) -> int:
    """Return the channel count for the variable `values`."""
    return sum(
        coefficient * (1 if term == CONSTANT else values[term])
        for term, coefficient in expression.items()
    )


class WidthEquations:
    """A system of equations in which each equation eliminates variables.

    An eliminated variable is a sum of the others with positive coefficients, so any positive
    values of the remaining variables are a solution.

    Attributes:
        values: The initial value of each variable.
    """

    def __init__(self) -> None:
        self.values: list[int] = []
        self._substitutions: dict[int, Expression] = {}

    def add_variable(self, value: int) -> Expression:
        self.values.append(value)
        return Counter({len(self.values) - 1: 1})

    def resolve(self, expression: Expression) -> Expression:
        """Return `expression` in terms of the variables that are not eliminated."""
        return sum_expressions(
            sum_expressions([self._substitutions.get(term, Counter({term: 1}))], coefficient)
            for term, coefficient in expression.items()
        )

    def add_equation(self, left: Expression, right: Expression) -> bool:
        """Require `left == right`, and return whether a solution was found.

        A solution is always found if the initial values satisfy every equation.
        """
        while True:
            left, right = self.resolve(left), self.resolve(right)
            left, right = left - right, right - left
            if not (left and right):
                return left == right
            if self._eliminate_variable(left, right) or self._eliminate_variable(right, left):
                return True
            if evaluate_expression(left, self.values) != evaluate_expression(right, self.values):
                return False
            self._reduce_equation(left, right)

    def _eliminate_variable(self, left: Expression, right: Expression) -> bool:
        """Solve for `left` if it is one variable whose coefficient divides `right`."""
        (variable, divisor), *other_terms = left.items()
        if other_terms or variable == CONSTANT or any(value % divisor for value in right.values()):
            return False
        quotient = Counter({term: coefficient // divisor for term, coefficient in right.items()})
        if quotient.total() == 1 and CONSTANT not in quotient:
            (other,) = quotient
            self.values[other] = max(self.values[other], self.values[variable])
        self._substitute_variable(variable, quotient)
        return True

    def _reduce_equation(self, left: Expression, right: Expression) -> None:
        """Apply a step of Euclid's algorithm to an equation that the initial values satisfy."""
        pairs = [(a, b) for a in left for b in right if CONSTANT not in (a, b)]
        if not pairs:
            variable = max(left | right)
            self._substitute_variable(variable, create_constant(self.values[variable]))
            return
        pair = min(pairs, key=lambda pair: abs(self.values[pair[0]] - self.values[pair[1]]))
        smaller, larger = sorted(pair, key=self.values.__getitem__)
        replacement = Counter({smaller: 1})
        if difference := self.values[larger] - self.values[smaller]:
            replacement += self.add_variable(difference)
        self._substitute_variable(larger, replacement)

    def _substitute_variable(self, variable: int, expression: Expression) -> None:
        self._substitutions[variable] = expression
        for other, substitution in self._substitutions.items():
            if variable in substitution:
                self._substitutions[other] = self.resolve(substitution)
