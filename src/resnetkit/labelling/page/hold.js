// Holding back keys and clicks while the user cannot yet have seen the photo they would reach.

const LOOK_MS = 600;

export class Hold {
  #changes = 0; // tasks that are replacing the photos
  #timer = null;
  #onEnd;
  ignoring = false; // whether this hold has ignored a key

  constructor(onEnd) {
    this.#onEnd = onEnd;
  }

  get active() {
    return this.#changes > 0 || this.#timer !== null;
  }

  beginChange() {
    this.#changes++;
  }

  endChange() {
    this.#changes--;
    if (this.ignoring) this.giveTimeToLook();
  }

  // Holds keys for LOOK_MS from now.
  giveTimeToLook() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#timer = null;
      if (!this.#changes) this.ignoring = false;
      this.#onEnd();
    }, LOOK_MS);
  }

  // The keys that follow an ignored one were meant for the photos after it. So the hold lasts
  // until the typing pauses.
  ignoreKey() {
    this.ignoring = true;
    this.giveTimeToLook();
  }
}
