"""The loader's halves as `datasets=` of a trainer: python with_ray_datasets.py CLASS_FOLDERS

Ray splits these datasets itself, so which rank gets which sample is not fixed.
"""

import sys
import tempfile

import ray.data
import ray.train
import ray.train.torch

import ingest


def train() -> None:
    rank = ray.train.get_context().get_world_rank()
    batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=4)
    print(f"rank {rank} saw {[sample for batch in batches for sample in batch['index'].tolist()]}")
    batches = ray.train.get_dataset_shard("files").iter_batches(batch_size=4)
    print(f"rank {rank} decoded {sum(len(batch['image']) for batch in batches)} files")


ray.init(include_dashboard=False)
recipe = ingest.recipes.imagenet(size=32)
stream = ingest.Loader(ingest.open(sys.argv[1]), recipe, batch_size=8).to_ray_dataset()
files = ray.data.read_binary_files(sys.argv[1], include_paths=True)

with tempfile.TemporaryDirectory() as results:
    ray.train.torch.TorchTrainer(
        train,
        datasets={"train": stream, "files": ingest.apply(files, recipe, id_column="path")},
        # Ray Data's tasks need a whole free CPU each.
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()
