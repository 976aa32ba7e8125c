// Reads what payload.py wrote.

const STATUSES = ["fail", "inconclusive", "inherited", "excused", "pass", "unpaired"];

async function unpack(script) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

async function loadData(section) {
  const [first, ...parts] = section.querySelectorAll("script[type='application/gzip']");
  const index = await unpack(first);
  // `error` is null where there is no figure, and `other` is empty where both names are the same.
  const tensors = index.tensors.map(([name, stage, step, status, other, error, allowed], number) => (
    { number, name, stage, step, status, other, error, allowed }
  ));
  const unpacked = [];
  const namesakes = (name, stage, step) => tensors.filter((tensor) => (
    tensor.name === name && tensor.stage === (stage ?? tensor.stage) && tensor.step === (step ?? tensor.step)
  ));
  return {
    ...index,
    tensors,
    modules: new Map(index.modules),
    first: tensors[index.first],
    featured: tensors[index.featured],
    asked: tensors[index.asked],

    async details({ number }) {
      const part = Math.floor(number / index.part);
      unpacked[part] ??= unpack(parts[part]);
      return (await unpacked[part])[number % index.part];
    },

    /** Links go by name, so that they still hold in the next run's report. */
    address(tensor) {
      const { name, stage, step } = tensor;
      const part = namesakes(name, stage, step).indexOf(tensor);
      return { tensor: name, stage, step, ...(part ? { part } : {}) };
    },

    at(query) {
      const step = query.has("step") ? Number(query.get("step")) : null;
      return namesakes(query.get("tensor"), query.get("stage"), step)[query.get("part") ?? 0];
    },
  };
}

function describeError({ status, error, allowed }) {
  if (error === null) return `${status}: no finite error`;
  return `${status}: error ${scientific(error)}${allowed ? `, allowed ${scientific(allowed)}` : ""}`;
}
