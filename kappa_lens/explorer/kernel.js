// The page's line to the kernel. widget.py puts this file before page.js, as anywidget takes one module.

const REST = 350; // milliseconds without a change, after which the replies are written
const SETTINGS = ["method", "layer", "alpha", "heads"];
const FROM_PYTHON = ["_row", "_prompt", "_edited", "_replies", "_problem", "_question_problem", "_task", "_answered"];
const TASKS = {
  question: "Running the model on this question…",
  edit: "Running the edit…",
  jacobian: "Measuring the Jacobian. Only the first move of this edit's layer needs that…",
  replies: "Writing the replies…",
};
const WAITING = "Waiting for the kernel. A cell that is running has to end first.";
const GONE = "The kernel has restarted or stopped, so this answer is old. Run the cells again for a live explorer.";

/**
 * Sends one request at a time, and merges all that the user changes meanwhile into the next.
 *
 * So no request overtakes another, and a slow kernel skips the values that a drag passed through.
 * Settings do not go by `save_changes`, which holds values back while `send` does not.
 */
class Kernel {
  #model;
  #onChange;
  #sent = null; // the request that the kernel has yet to answer
  #queued = null; // the one to send after it
  #isGone;
  #replyTimer;
  #events = [...SETTINGS, ...FROM_PYTHON].map((name) => `change:${name}`);
  #jupyterKernel;

  constructor(model, element, onChange) {
    this.#model = model;
    this.#onChange = onChange;
    for (const event of this.#events) model.on(event, this.update);
    // ipywidgets marks a view that has no kernel from the start, and reports a restart.
    this.#isGone = element.classList.contains("jupyter-widgets-disconnected");
    model.on("comm_live_update", this.#stop);
    // It does not report a shutdown or a change of kernel.
    this.#jupyterKernel = model.widget_manager?.kernel;
    this.#jupyterKernel?.disposed?.connect(this.#stop);
    this.#jupyterKernel?.connectionStatusChanged?.connect(this.#onConnection);
  }

  close() {
    clearTimeout(this.#replyTimer);
    for (const event of this.#events) this.#model.off(event, this.update);
    this.#model.off("comm_live_update", this.#stop);
    this.#jupyterKernel?.disposed?.disconnect(this.#stop);
    this.#jupyterKernel?.connectionStatusChanged?.disconnect(this.#onConnection);
  }

  /** The value that the user last chose, or else Python's. */
  get(name) {
    const pending = this.#pending;
    return name in pending ? pending[name] : this.#model.get(name);
  }

  request(changes) {
    this.#queued = { ...this.#queued, ...changes };
    this.update();
  }

  /** What to tell the user, and which parts of the page no longer match the controls. */
  get status() {
    if (this.#isGone) return { text: GONE, isGone: true, isPromptOld: true, isEditOld: true };
    const task = this.#model.get("_task");
    const pending = this.#pending;
    const isPromptOld = task === "question" || "_row" in pending;
    const isEditRunning = task === "edit" || task === "jacobian";
    const isEditOld = isPromptOld || isEditRunning || SETTINGS.some((name) => name in pending);
    const text = TASKS[task] ?? (this.#sent ? WAITING : "");
    return { text, isGone: false, isPromptOld, isEditOld };
  }

  update = () => {
    clearTimeout(this.#replyTimer);
    if (this.#sent?.id === this.#model.get("_answered")) this.#sent = null;
    if (!this.#sent && !this.#isGone) {
      if (this.#queued) this.#sendQueued();
      else if (this.#lacksReplies) this.#replyTimer = setTimeout(() => this.request({ replies: true }), REST);
    }
    this.#onChange();
  };

  #sendQueued() {
    // At random, since the same explorer may be shown in several places.
    this.#sent = { ...this.#queued, id: String(Math.random()) };
    this.#queued = null;
    try {
      this.#model.send(this.#sent);
    } catch {
      // Other hosts than JupyterLab may give no earlier sign.
      this.#isGone = true;
    }
  }

  /** A request may have been lost with the connection, and does no harm if it arrives twice. */
  #onConnection = (_, status) => {
    if (status !== "connected" || !this.#sent) return;
    this.#queued = this.#pending;
    this.#sent = null;
    this.update();
  };

  #stop = () => {
    this.#isGone = true;
    this.update();
  };

  get #pending() {
    return { ...this.#sent, ...this.#queued };
  }

  get #lacksReplies() {
    if (this.#model.get("_task")) return false;
    const replies = this.#model.get("_replies");
    return !("before" in replies && "after" in replies);
  }
}
