"""What a column's name says about it. Only English names are understood."""

import re
from dataclasses import dataclass

_PERSON = (
    "patient|pat|pt|person|subject|subj|participant|respondent|individual|volunteer|donor|child|"
    "customer|cust|client|user|member|account|applicant|borrower|passenger|resident|household|"
    "employee|emp|worker|student|pupil|candidate|speaker|author|player|driver|owner|beneficiary"
)
_KEY = "id|uid|uuid|guid|identifier|no|nr|nbr|num|number|key|ref"
_PERSONAL = (
    "e ?mail|(?:tele)?phone|ssn|mrn|pid|usubjid|nhs|passport|iban|login|"
    "social security|national id|medical record"
)
_OF_A_PERSON = re.compile(
    rf"(?:.* )?(?:{_PERSON})(?: s)? ?(?:{_KEY}|name|code|hash)|(?:id|name) (?:of )?(?:{_PERSON})"
)
_PERHAPS_OF_A_PERSON = re.compile(
    rf"{_PERSON}|(?:full ?)?name|(?:home )?address|mobile (?:{_KEY})"
    rf"|(?:.* )?(?:{_PERSONAL})(?: ?(?:address|{_KEY}))?"
)
_PART_OF_A_NAME = re.compile(r"(?:.* )?(?:first|given|fore|middle|last|family|sur) ?name")
_NUMBERING = re.compile(rf"(?:.* )?(?:{_KEY}|index|idx|row|record|serial|line|seq)|row ?(?:id|num)")
_PROPERTIES = """
    age year yr month week day hour minute second time timestamp date t step cycle duration tenure
    count total amount price cost income salary wage balance revenue sale score rank rating grade
    weight height length width depth size area volume mass distance speed rate level dose pressure
    temperature temp pulse population quantity mileage
    country nation nationality state province region county district city town zip zipcode postcode
    postal location station store branch site hospital clinic ward school department language
    diagnosis diagnoses diag dx icd disease condition procedure drug medication treatment gene
    category class type kind group segment occupation job profession title industry sector
    product item sku brand make model species breed variety genre team
"""
_PROPERTY_WORDS = frozenset(word + end for word in _PROPERTIES.split() for end in ("", "s"))


@dataclass(frozen=True)
class Title:
    words: str
    """In lower case with spaces between: `patient id` for `PatientID` or `patient_id`."""

    @classmethod
    def of(cls, written: str) -> "Title":
        apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written).replace("#", " no")
        return cls(" ".join(re.findall(r"[^\W\d_]+", apart.casefold())))

    @property
    def names_people(self) -> bool:
        return bool(_OF_A_PERSON.fullmatch(self.words))

    @property
    def may_name_people(self) -> bool:
        """`customer` or `phone` does, unless it has few values, such as yes and no."""
        return bool(_PERHAPS_OF_A_PERSON.fullmatch(self.words))

    @property
    def is_part_of_a_name(self) -> bool:
        return bool(_PART_OF_A_NAME.fullmatch(self.words))

    @property
    def is_numbering(self) -> bool:
        return bool(_NUMBERING.fullmatch(self.words))

    @property
    def is_a_property(self) -> bool:
        """A measurement or a category, whose values alone may look like ids."""
        return not _PROPERTY_WORDS.isdisjoint(self.words.split())
