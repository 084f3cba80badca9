"""Train a small patched ViT on scikit-learn's digits, reload it, and print its accuracy and learned rates."""

import hf_dropaut as hd
from hf_dropaut.data.splits import load_splits
from hf_dropaut.tasks import load_trained
from hf_dropaut.training.arguments import parse_settings
from hf_dropaut.training.metrics import score
from hf_dropaut.training.run import train
from hf_dropaut.training.setup import prepare_data


def main() -> None:
    settings = parse_settings(["--recipe", "digits-vit", "--output_dir", "runs/demo", "--overwrite_output_dir"])
    train(settings)

    _, model, processor = load_trained("runs/demo")
    data = prepare_data(settings, load_splits(settings, settings.seed), processor)
    accuracy = score(model, data.test, settings.eval_batch_size)["accuracy"]
    print(f"\nReloaded runs/demo. Accuracy on {len(data.test.labels)} test images: {accuracy:.2%}")
    print("Learned drop rates:")
    for site, rate in hd.drop_rates(model, data.validation.batch(range(len(data.validation.labels)))).items():
        print(f"  {site:<20}{rate:.3f}")


if __name__ == "__main__":
    main()
