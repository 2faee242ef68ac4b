"""Tiny real models, optimizers and data sources of other libraries, each as its users would set it up."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

import datasets
import diffusers
import peft
import schedulefree
import torch
import torch.nn.functional as F
import transformers
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN
from torchao.quantization import quantize_
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
from torchdata.stateful_dataloader import StatefulDataLoader

from camshaft import Loader
from tests.ecosystem.vision import timm, torchvision
from tests.support import token_loss, token_model, token_samples

LENGTHS = [9, 3, 4, 8, 2, 7, 5, 3, 6]
SAMPLES = len(LENGTHS)
MEMBERS = {}


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, 0.9, weight_decay=0.01)


def own_loss(model, batch):
    return model(**batch).loss


@dataclass
class Member:
    model: nn.Module
    samples: list
    #: The loss of one batch, as a plain loop computes it.
    plain_loss: Callable = own_loss
    step: dict = field(default_factory=dict)
    collate: Callable = default_collate
    optimizer: Callable = sgd
    #: From the rank and the number of ranks to that rank's batches of two. The default is a Loader.
    source: Callable | None = None
    validation_forward: Callable | None = None
    units: type = nn.Linear
    tolerance: float = 2e-6

    def data(self, rank=0, world=1):
        return self.source(rank, world) if self.source else Loader(self.samples, 2, collate_fn=self.collate)

    def new_optimizer(self):
        return self.optimizer([each for each in self.model.parameters() if each.requires_grad])


def member(function):
    def build():
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            return function()

    MEMBERS[function.__name__] = build
    return function


def padded(samples):
    pads = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {
        key: nn.utils.rnn.pad_sequence([torch.as_tensor(each[key]) for each in samples], True, pad)
        for key, pad in pads.items()
    }


def texts(labels=lambda tokens: tokens):
    tokens = [torch.randint(1, 30, (length,)) for length in LENGTHS]
    return [{"input_ids": t, "attention_mask": torch.ones_like(t), "labels": labels(t)} for t in tokens]


SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


@member
def causal():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, use_cache=False))
    return Member(model, texts(), collate=padded, units=type(model.model.layers[0]))


@member
def masked():
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model, samples = transformers.BertForMaskedLM(config), texts(lambda t: t.masked_fill(t % 2 == 0, -100))
    for sample in samples[2:4]:  # a batch in which nothing was masked, so that the model's own loss is NaN
        sample["labels"] = torch.full_like(sample["labels"], -100)
    return Member(model, samples, collate=padded, units=type(model.bert.encoder.layer[0]))


@member
def seq2seq():
    sizes = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )
    samples = texts(lambda tokens: torch.randint(1, 30, (11 - len(tokens),)))
    return Member(model, samples, collate=padded, units=type(model.encoder.block[0]), tolerance=2e-5)


def mixtral(**options):
    sizes = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, use_cache=False, **options))


@member
def experts():
    model = mixtral()
    return Member(model, texts(), collate=padded, units=type(model.model.layers[0]))


@member
def lora():
    found = causal()
    found.model.gradient_checkpointing_enable()
    found.model = peft.get_peft_model(found.model, peft.LoraConfig("CAUSAL_LM", r=2, init_lora_weights=False))
    found.tolerance = 2e-7
    return found


def of_pairs(model, samples, loss_fn, **options):
    return Member(model, samples, lambda model, b: loss_fn(model(b[0]), b[1]), {"loss_fn": loss_fn}, **options)


@member
def classification():
    model = timm.models.VisionTransformer(img_size=8, patch_size=4, num_classes=5, embed_dim=8, depth=2, num_heads=2)
    samples = list(zip(torch.randn(SAMPLES, 3, 8, 8), torch.randn(SAMPLES, 5).softmax(1), strict=True))
    return of_pairs(
        model, samples, import_module("timm.loss").SoftTargetCrossEntropy(), units=type(model.blocks[0]), tolerance=2e-5
    )


@member
def lookahead():
    def optimizer(parameters):
        return import_module("timm.optim").Lookahead(sgd(parameters), k=2)

    samples = list(zip(torch.randn(SAMPLES, 4).double(), torch.randint(5, (SAMPLES,)), strict=True))
    loss_fn = import_module("timm.loss").BinaryCrossEntropy(sum_classes=True)
    return of_pairs(token_model(), samples, loss_fn, optimizer=optimizer, tolerance=1e-10)


@member
def detection():
    models, backbone = torchvision.models.detection, nn.Conv2d(3, 4, 4, 4)
    backbone.out_channels = 4
    anchors = models.anchor_utils.AnchorGenerator(((8, 12),), ((1.0,),))
    model = models.RetinaNet(backbone, 3, min_size=16, max_size=16, anchor_generator=anchors)
    corners = [torch.rand(n % 4, 2) * 6 for n in LENGTHS]  # two images have no box
    targets = [{"boxes": torch.cat([c, c + 9], 1), "labels": torch.randint(3, (len(c),))} for c in corners]

    def with_losses(model, batch):  # in eval mode it returns boxes instead
        model.training = True
        return model(*batch)

    return Member(
        model,
        list(zip(torch.rand(SAMPLES, 3, 16, 16), targets, strict=True)),
        lambda model, batch: sum(with_losses(model, batch).values()),
        collate=lambda samples: tuple(map(list, zip(*samples, strict=True))),
        validation_forward=with_losses,
        units=nn.Conv2d,
    )


@member
def diffusion():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = diffusers.UNet2DModel(4, 1, 1, **blocks, layers_per_block=1, norm_num_groups=2)
    images, noise, times = torch.randn(SAMPLES, 1, 4, 4), torch.randn(SAMPLES, 1, 4, 4), torch.arange(SAMPLES) * 99
    samples = list(zip(diffusers.DDPMScheduler().add_noise(images, noise, times), times, noise, strict=True))

    def forward(model, batch):
        return model(batch[0], batch[1]).sample, batch[2]

    step = {"loss_fn": F.mse_loss, "forward": forward}
    units = type(model.down_blocks[0].resnets[0])
    return Member(model, samples, lambda *both: F.mse_loss(*forward(*both)), step, units=units)


@member
def graphs():
    samples = [
        Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n)), y=torch.randint(3, (n,)), known=torch.arange(n) % 3 < 2)
        for n in LENGTHS
    ]

    def forward(model, batch):
        return model(batch.x, batch.edge_index)[batch.known], batch.y[batch.known]

    model, step = GCN(4, 8, 2, 3), {"loss_fn": F.cross_entropy, "forward": forward}
    return Member(
        model,
        samples,
        lambda *both: F.cross_entropy(*forward(*both)),
        step,
        Batch.from_data_list,
        units=type(model.convs[0]),
    )


@member
def quantization_aware():
    model = token_model(torch.float32)
    # A symmetric range puts each row's largest weight on a rounding boundary, where its last bit decides its gradient.
    config = IntxFakeQuantizeConfig(torch.int4, "per_channel", is_symmetric=False)
    quantize_(model, QATConfig(weight_config=config, step="prepare"))
    return of_pairs(model, token_samples(SAMPLES, torch.float32), token_loss)


@member
def schedule_free():
    def optimizer(parameters):
        return schedulefree.AdamWScheduleFree(parameters, 0.05, weight_decay=0.01)

    return of_pairs(token_model(), token_samples(SAMPLES), token_loss, optimizer=optimizer, tolerance=1e-10)


def table_of(found):
    return datasets.Dataset.from_list([{key: value.tolist() for key, value in row.items()} for row in found.samples])


@member
def arrow_table():
    found = causal()
    found.source = lambda rank, world: Loader(table_of(found).with_format("torch"), 2, collate_fn=padded)
    return found


@member
def arrow_stream():
    found = causal()
    found.source = lambda rank, world: DataLoader(
        split_dataset_by_node(table_of(found).to_iterable_dataset(), rank, world), 2, collate_fn=padded
    )
    return found


@member
def stateful_loader():
    found = of_pairs(token_model(), token_samples(SAMPLES), token_loss, tolerance=1e-10)
    found.source = lambda rank, world: StatefulDataLoader(found.samples[rank::world], 2)
    return found
