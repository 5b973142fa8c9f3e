"""What SGLang's wheel lacks on a CPU. Python imports this as it starts, in the test environment.

The wheel has no CPU kernels, and torchvision does not import beside the CPU build of torch. So a
few index helpers are written here in torch, and the rest imports but raises when it is called.
"""

import copy
import importlib.abc
import importlib.util
import json
import os
import sys
import types

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")
# A test that names a file here gets a line of JSON in it for each decoding step.
STEPS_VARIABLE = "SGLANG_SHIMS_STEPS"


def assign_req_to_token_pool_cpu(rows, table, starts, ends, places, _width):
    spans = places[: int((ends - starts).sum())].split((ends - starts).tolist())
    for row, start, span in zip(rows, starts, spans, strict=True):
        table[row, start : start + len(span)] = span


def assign_extend_cache_locs_cpu(rows, table, starts, ends, places, _width):
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        places[at : at + end - start] = table[row, start:end]
        at += end - start


def assign_draft_cache_locs_contiguous_cpu(rows, table, starts, places, width, _topk, steps):
    assign_extend_cache_locs_cpu(rows, table, starts, starts + steps, places, width)


def build_tree_kernel_efficient_cpu(_up, _best, lengths, mask, positions, index, child, *sizes):
    requests, width = index.shape
    offsets = lengths.new_tensor(range(width))
    mask.view(requests, width, width).tril_()
    positions.view(requests, width)[:] = lengths[:, None] + offsets
    index.view(-1)[:] = lengths.new_tensor(range(requests * width))
    child[:, :-1] = offsets[1:]


def fill_bonus_tokens_cpu(accepted, counts, out, width):
    out[:] = accepted.view(-1, width).gather(1, counts[:, None].long() - 1)[:, 0]


def fill_accept_out_cache_loc_cpu(accepted, places, out):
    kept = accepted[accepted >= 0].long()
    out[: len(kept)] = places[kept]


def copy_all_layer_kv_cache_cpu(_buffers, _strides, targets, sources):
    assert targets.equal(sources), "a chain's accepted tokens are already in place"


def verify_tree_greedy_cpu(
    predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **links
):
    chain = [*range(1, candidates.shape[1]), -1]
    assert all(row == chain for row in links["retrive_next_token"].tolist()), "not a chain"
    assert (links["retrive_next_sibling"] == -1).all(), "not a chain"
    for row, (drafts, truth) in enumerate(zip(candidates, target_predict, strict=True)):
        accept_token_num[row] = count = int((drafts[1:] == truth[:-1]).cumprod(0).sum())
        accept_index[row, : count + 1] = places = retrive_index[row, : count + 1]
        predicts[places] = truth[: count + 1].to(predicts.dtype)


class Missing(type):
    """Classes of this kind can be subclassed, and have any attribute."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Missing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not available on a CPU")


class StandIn(types.ModuleType):
    def __getattr__(self, name):
        return globals().get(name.strip("_")) or getattr(Missing(self.__name__, (), {}), name)


def give_verify_its_lengths(module):
    """The torch backend reads lengths that SGLang sets only for a prefill.

    Like a GPU's backend, it then verifies only the width that it was built for.
    """
    backend = module.TorchNativeAttnBackend
    stock_init, stock_extend = backend.__init__, backend.forward_extend

    def init(self, *args, **kwargs):
        from sglang.srt.runtime_context import get_spec

        stock_init(self, *args, **kwargs)
        self.width = get_spec().speculative_num_draft_tokens

    def forward_extend(self, q, k, v, layer, batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify():
            assert len(q) == batch.batch_size * self.width, "a backend of another width"
            masks = batch.spec_info.custom_mask.view(batch.batch_size, self.width, self.width)
            assert masks.equal(masks.new_ones(masks.shape).tril()), "not a chain"
            batch = copy.copy(batch)
            batch.extend_prefix_lens = batch.seq_lens
            batch.extend_seq_lens = batch.seq_lens.new_full(batch.seq_lens.shape, self.width)
            batch.seq_lens = batch.seq_lens + self.width
        return stock_extend(self, q, k, v, layer, batch, *args, **kwargs)

    backend.__init__, backend.forward_extend = init, forward_extend


def let_heads_attend(module):
    """No backend that a head can use runs here, so it gets the torch one."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    class LaterPass(TorchNativeAttnBackend):
        def forward_decode(self, q, k, v, layer, batch, *args, **kwargs):
            batch = copy.copy(batch)
            batch.seq_lens = batch.seq_lens + self.drafted
            return super().forward_decode(q, k, v, layer, batch, *args, **kwargs)

    def for_later_passes(self):
        passes = [LaterPass(self.draft_model_runner) for _ in range(1, self.speculative_num_steps)]
        for drafted, backend in enumerate(passes, 1):
            backend.drafted, backend.swa_out_cache_loc = drafted, None
        return types.SimpleNamespace(attn_backends=passes, init_forward_metadata=lambda _: None)

    factory = module.DraftBackendFactory
    factory.create_decode_backend = for_later_passes
    factory.create_draft_extend_backend = lambda f: TorchNativeAttnBackend(f.draft_model_runner)


def record_steps(module):
    """Notes what reaches the model, and whether the step before it is still unprocessed."""
    stock = module.TpModelWorker.forward_batch_generation

    def forward_batch_generation(self, batch, *args, **kwargs):
        if batch and (batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify()):
            step = {
                "requests": len(batch.reqs),
                "tokens": len(batch.input_ids),
                "overlaps": any(request.inflight_steps > 1 for request in batch.reqs),
            }
            with open(os.environ[STEPS_VARIABLE], "a") as file:
                print(json.dumps(step), file=file)
        return stock(self, batch, *args, **kwargs)

    if STEPS_VARIABLE in os.environ:
        module.TpModelWorker.forward_batch_generation = forward_batch_generation


def give_seeds_their_noise(module):
    """Any noise will do that depends only on the seed and the position."""
    import torch

    def row(seed, position, columns):
        generator = torch.Generator().manual_seed(hash((seed, position)))
        return torch.randint(1 << 32, columns.shape, generator=generator)

    module.murmur_hash32 = lambda seeds, positions, columns: torch.stack(
        [row(*each, columns) for each in zip(seeds.tolist(), positions.tolist(), strict=True)]
    )


AFTER_IMPORT = {
    "sglang.srt.layers.sampler": give_seeds_their_noise,
    "sglang.srt.layers.attention.torch_native_backend": give_verify_its_lengths,
    "sglang.srt.speculative.draft_utils": let_heads_attend,
    "sglang.srt.managers.tp_worker": record_steps,
}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name in ABSENT or name.partition(".")[0] in ABSENT:
            # transformers asks whether torchvision exists, and must be told the truth.
            if sys._getframe(2).f_code.co_name != "find_spec":
                return importlib.util.spec_from_loader(name, self, is_package=True)
        elif name in AFTER_IMPORT:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            run = spec.loader.exec_module

            def exec_module(module):
                run(module)
                AFTER_IMPORT[name](module)

            spec.loader.exec_module = exec_module
            return spec
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
