"""What SGLang's wheel lacks on a CPU. Python imports this as it starts, in the test environment.

The wheel has no CPU kernels, and torchvision does not import beside the CPU build of torch. So a
few index helpers are written here in torch, and the rest imports but raises when it is called.
"""

import importlib.abc
import importlib.util
import sys
import types

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")
ATTENTION = "sglang.srt.layers.attention.torch_native_backend"


def assign_req_to_token_pool_cpu(rows, table, starts, ends, places, _width):
    spans = places[: int((ends - starts).sum())].split((ends - starts).tolist())
    for row, start, span in zip(rows, starts, spans, strict=True):
        table[row, start : start + len(span)] = span


def assign_extend_cache_locs_cpu(rows, table, starts, ends, places, _width):
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        places[at : at + end - start] = table[row, start:end]
        at += end - start


def fill_accept_out_cache_loc_cpu(accepted, places, out):
    kept = accepted[accepted >= 0].long()
    out[: len(kept)] = places[kept]


def copy_all_layer_kv_cache_cpu(_buffers, _strides, targets, sources):
    assert targets.equal(sources), "a chain's accepted tokens are already in place"


def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, child, sibling, batch, n):
    import torch

    assert mask.view(batch, n, n).equal(torch.ones(batch, n, n).tril().bool()), "not a chain"
    positions.copy_((lengths[:, None] + torch.arange(n)).flatten())
    index.copy_(torch.arange(batch * n).view(batch, n))
    child[:], sibling[:] = torch.arange(1, n + 1), -1
    child[:, -1] = -1


def verify_tree_greedy_cpu(
    predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_links
):
    """For chains only, which the helper above checks."""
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


def give_verify_its_lengths(backend):
    """The torch backend reads lengths that SGLang sets only for a prefill."""
    stock = backend.forward_extend

    def forward_extend(self, q, k, v, layer, batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify():
            import copy

            batch, width = copy.copy(batch), batch.spec_info.draft_token_num
            batch.extend_prefix_lens = batch.seq_lens
            batch.extend_seq_lens = batch.seq_lens.new_full(batch.seq_lens.shape, width)
            batch.seq_lens = batch.seq_lens + width
        return stock(self, q, k, v, layer, batch, *args, **kwargs)

    backend.forward_extend = forward_extend


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name in ABSENT or name.partition(".")[0] in ABSENT:
            # transformers asks whether torchvision exists, and must be told the truth.
            if sys._getframe(2).f_code.co_name != "find_spec":
                return importlib.util.spec_from_loader(name, self, is_package=True)
        elif name == ATTENTION:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            run = spec.loader.exec_module

            def exec_module(module):
                run(module)
                give_verify_its_lengths(module.TorchNativeAttnBackend)

            spec.loader.exec_module = exec_module
            return spec
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
