"""An auditor: a rule with its memory, and training on the root data."""

from floa_app.parties.experiment import Experiment
from floa_app.parties.root import Root
from floa_app.training.state import StateStore
from strategies.audit.auditor import answer_audit
from strategies.private.auditor import PrivateAuditor
from strategies.protocol.global_model import GlobalModel
from strategies.protocol.packets import Packet
from strategies.protocol.spool import Spool


def audit(
    experiment: Experiment,
    store: StateStore,
    request: Packet,
    number: int = 0,
    spool: Spool | None = None,
) -> Packet:
    """The answer of the experiment's auditor with that number.

    The first request of a private round leaves its training in `store`, since the second may
    reach another process, and training again need not give the same bits.
    """
    name, rule = f"auditor-{number}" if number else "auditor", experiment.make_rule()
    rows, classes, seed = experiment.roots[number], len(experiment.data.classes), experiment.seed
    round_, phase = request.header["round"], request.header.get("private")
    kept = dict(store.load(f"{name}-begun", round_)) if phase == "verdict" else {}

    def root_for(model: GlobalModel, round_: int) -> Root:
        return Root(experiment.learner, rows, classes, store, seed, model, round_, name, kept)

    rule.load_state_dict(store.load(f"{name}-rule", request.header["committed"]))
    if experiment.contributors:
        secrecy = experiment.secrecy
        auditor = PrivateAuditor(secrecy.secret_key(), secrecy.ledger, experiment.contributors)
        answer = auditor.answer(request, rule, root_for, seed, experiment.device, kept)
        store.save(f"{name}-begun", round_, kept if phase == "directions" else {})
    else:
        answer = answer_audit(request, rule, root_for, seed, experiment.device, spool)
    if phase != "directions" and (state := rule.state_dict()):
        store.save(f"{name}-rule", round_, state)
    return answer
