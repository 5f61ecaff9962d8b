import dataclasses
import re
from pathlib import Path

import pytest
import transformers

import stagecut as sc
from stagecut.trainer.arguments import REFUSED, check_arguments
from tests.trainer.jobs import causal, launched

#: Each was traced through transformers' trainer, and means on a pipeline what it means there.
HONOURED = """
output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type
lr_scheduler_kwargs warmup_steps optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon
optim_target_modules gradient_accumulation_steps average_tokens_across_devices max_grad_norm
label_smoothing_factor bf16 tf32 activation_checkpointing gradient_checkpointing use_cache
neftune_noise_alpha torch_empty_cache_steps logging_strategy logging_steps logging_first_step
log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica
disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start
eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
save_only_model save_strategy save_steps save_total_limit push_to_hub hub_token hub_private_repo hub_model_id
hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu
dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
dataloader_prefetch_factor dataloader_multiprocessing_context remove_unused_columns label_names
length_column_name ddp_find_unused_parameters ddp_timeout skip_memory_metrics do_train do_eval do_predict
resume_from_checkpoint local_rank accelerator_config
"""
#: They have no effect without a field that is refused.
DETAILS = "fsdp_config torch_compile_backend torch_compile_mode liger_kernel_config"
REFUSED_VALUES = {
    "optim": "lomo",
    "activation_checkpointing_kwargs": {"offload": True},
    "train_sampling_strategy": "batch_rebalance",
    "dataloader_in_order": False,
}
OTHERS = {*REFUSED_VALUES, "gradient_checkpointing_kwargs", "ddp_backend"}


def test_every_field_has_been_decided_on():
    fields = {each.name for each in dataclasses.fields(transformers.TrainingArguments)}
    assert fields - {*HONOURED.split(), *DETAILS.split(), *OTHERS, *REFUSED} == set()


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_is_refused_by_name_and_listed_in_the_docs(tmp_path, name):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    setattr(args, name, True)
    with pytest.raises(sc.StagecutError, match=f"\n{name}: "):
        check_arguments(args)
    assert f"`{name}`" in (Path(__file__).parents[2] / "docs/trainer.md").read_text()


@launched()
def test_the_trainer_names_all_refused_values_at_once(tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, **REFUSED_VALUES)
    with pytest.raises(sc.StagecutError) as caught:
        sc.Trainer(causal(), args)
    assert set(re.findall(r"^\w+", str(caught.value), re.MULTILINE)[1:]) == set(REFUSED_VALUES)


@launched()
def test_model_init_and_other_classes_are_refused(tmp_path):
    with pytest.raises(sc.StagecutError, match="model_init"):
        sc.Trainer(model_init=lambda: causal(), args=transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(sc.StagecutError, match="takes a subclass"):
        sc.pipelined(dict)
