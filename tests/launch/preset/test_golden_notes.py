"""Every recorded note has a counterpart, and the planner says nothing that was not recorded."""

import re

from conformance.planner import launches
from tests.support.golden import golden, needs_golden

SIDE = r"^SIDE_SLOT refusé \("
TENSOR = r"^SPLIT_MODE=tensor refusé \("
PERSIST = r"^SLOT_PERSIST refusé \("
NO_SPEC = r"^SPEC=\S+ : {}.* sans décodage spéculatif$".format
# One French note may hold several findings, which are then several codes.
CODES = {
    "batch-threads-all": "^EXTRA_ARGS règle le CPU du batch",
    "cache-ram-auto": "^cache de prompts",
    "cache-ram-invalid": "^CACHE_RAM=.* illisible",
    "cache-ram-unsupported": ": CACHE_RAM ignoré",
    "cache-reuse": "^avertissement : --cache-reuse",
    "ckpt-min-step-invalid": "^CKPT_MIN_STEP=.* refusé",
    "ckpt-min-step-unsupported": ": CKPT_MIN_STEP ignoré",
    "context-shift": "^avertissement : --context-shift",
    "context-shift-default": "glisse le contexte par défaut",
    "ctx-checkpoints-invalid": "^CTX_CHECKPOINTS=.* illisible",
    "ctx-checkpoints-unsupported": ": CTX_CHECKPOINTS ignoré",
    "cuda-graph-opt-invalid": "^CUDA_GRAPH_OPT=.* ignoré",
    "cuda-launch-queues-invalid": "^CUDA_LAUNCH_QUEUES=.* ignoré",
    "direct-io-unsupported": "--load-mode dio",
    "draft-is-model": "^MODEL_DRAFT est le modèle principal",
    "draft-unused": "^MODEL_DRAFT ignoré",
    "experts-by-hand": "^experts placés à la main",
    "fit-target": "^--fit-target",
    "fit-target-context": "^FIT_TARGET=.* non fixé",
    "fit-target-fit-disabled": "^FIT_TARGET=.* --fit inactif",
    "fit-target-invalid": "^FIT_TARGET=.* des Mio par carte",
    "fit-target-raised": "marges sous .* remontées",
    "fit-target-unsupported": "^FIT_TARGET=.* ne connaît pas",
    "graph-opt": "^GGML_CUDA_GRAPH_OPT=1",
    "graph-opt-attention": "^CUDA_GRAPH_OPT ignoré : -ot",
    "hybrid-old-build": "évincés trop tôt",
    "hybrid-ram": "^modèle hybride de .* de RAM",
    "kv-bf16": "^cache KV .* numérique différente",
    "kv-lossy": "^cache KV .* perte mesurable",
    "kv-slightly-lossy": "^cache KV .* modifie légèrement",
    "launch-queues": r"^CUDA_SCALE_LAUNCH_QUEUES=\S+ \(CUDA_LAUNCH_QUEUES\)",
    "launch-queues-auto": "^CUDA_SCALE_LAUNCH_QUEUES=.* pipeline",
    "ngl-auto": "^NGL=999",
    "offload-threshold": "^GGML_OP_OFFLOAD_MIN_BATCH=",
    "op-offload-min-batch-invalid": "^OP_OFFLOAD_MIN_BATCH=.* ignoré",
    "reasoning-preserve-invalid": "^REASONING_PRESERVE=.* illisible",
    "reasoning-preserve-overridden": "fixe déjà preserve_reasoning",
    "reasoning-preserve-unsupported": "ne connaît pas --reasoning-preserve",
    "reasoning-unsupported": "ne connaît pas --reasoning :",
    "side-slot": "^SIDE_SLOT : ",
    "side-slot-context": SIDE + "CTX doit",
    "side-slot-external": SIDE + "preset externe",
    "side-slot-overridden": SIDE + ".* dans EXTRA_ARGS",
    "side-slot-parallel": SIDE + "PARALLEL=",
    "side-slot-unknown-vram": SIDE + "VRAM NVIDIA inconnue",
    "side-slot-unsupported": SIDE + "ce moteur",
    "side-slot-vram": SIDE + "VRAM insuffisante",
    "slot-persist-no-folder": PERSIST + "dossier",
    "slot-persist-public": PERSIST + "moteur joignable",
    "slot-persist-speculation": PERSIST + "décodage spéculatif",
    "slot-persist-unsupported": PERSIST + "ce moteur",
    "spec-draft": "→ (tête MTP|brouillon)",
    "spec-draft-flag": NO_SPEC(r"--spec-draft-\S+ dans EXTRA_ARGS"),
    "spec-draft-kind": NO_SPEC("MODEL_DRAFT est une tête"),
    "spec-draft-missing": NO_SPEC(r"MODEL_DRAFT=\S+ introuvable"),
    "spec-draft-unplaced": "--fit ne compte pas le brouillon",
    "spec-failed-before": NO_SPEC("le dernier lancement"),
    "spec-head-unused": "^tête MTP du modèle inutilisée",
    "spec-invalid": r"^SPEC=\S+ illisible",
    "spec-n-max-invalid": "^SPEC_N_MAX=.* illisible",
    "spec-ngram": "SPEC=ngram → n-grammes",
    "spec-ngram-hybrid": "^modèle hybride : chaque brouillon",
    "spec-ngram-only": "→ n-grammes seuls",
    "spec-ngram-unsupported": NO_SPEC("ce moteur ne connaît pas --spec-ngram"),
    "spec-no-head": NO_SPEC("pas de tête MTP"),
    "spec-old-build": NO_SPEC(r"moteur b\d+"),
    "spec-overridden": ": SPEC ignoré",
    "spec-sampling-auto": "^SPEC_SAMPLING=.* avec SPEC=auto",
    "spec-sampling-invalid": "^SPEC_SAMPLING=.* illisible",
    "spec-sampling-stateful": "^SPEC_SAMPLING=.* refusé avec",
    "spec-synthetic": "AU HASARD",
    "spec-tuning-unused": "^SPEC_N_MAX et SPEC_SAMPLING ignorés",
    "spec-unknown-model": NO_SPEC("métadonnées"),
    "spec-unsupported": NO_SPEC("ce moteur ne connaît pas draft-"),
    "spec-weights-on-cpu": NO_SPEC(".* sur CPU : un lot"),
    "split-mode-invalid": TENSOR + "SPLIT_MODE=.* illisible",
    "tensor-mode": r"^SPLIT_MODE=tensor \(expérimental",
    "tensor-mode-architecture": TENSOR + "architecture",
    "tensor-mode-cache-type": TENSOR + "cache KV .* n'accepte que",
    "tensor-mode-external": TENSOR + "preset externe",
    "tensor-mode-flash-attention": TENSOR + "Flash Attention",
    "tensor-mode-hybrid": "non validés en amont",
    "tensor-mode-kv-on-cpu": TENSOR + "cache KV sur CPU",
    "tensor-mode-layers": TENSOR + "NGL=",
    "tensor-mode-overridden": TENSOR + ".* déjà posée",
    "tensor-mode-override": TENSOR + "couches .* sur CPU",
    "tensor-mode-unknown-cards": TENSOR + "cartes inconnues",
    "tensor-mode-unknown-model": TENSOR + "métadonnées",
    "tensor-mode-unsupported": TENSOR + "ce moteur",
    "tensor-mode-vram": TENSOR + "VRAM insuffisante",
    "threads-batch-invalid": "^THREADS_BATCH=.* ignoré",
    "threads-invalid": "^THREADS=.* ignoré",
    "threads-limited": "^threads auto",
}


@needs_golden
def test_notes_correspond_in_every_case():
    seen, differences = set(), []
    for case, (_, plan) in zip(golden()["cases"], launches(golden()), strict=True):
        expected = []
        for note in case["notes"] or ():
            codes = [code for code, pattern in CODES.items() if re.search(pattern, note)]
            assert codes, note
            expected += codes
        found = sorted(note.code for note in plan.notes)
        if found != sorted(expected):
            differences.append(([case[key] for key in "mche"], set(found) ^ set(expected)))
        seen.update(expected)
    assert differences == []
    assert seen == set(CODES)
